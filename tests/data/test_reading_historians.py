"""Long tables, and values that are logged only when they change."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("error")

NAN = np.nan
K = np.arange(240)
STAMPS = pd.date_range("2024-02-01 22:00", periods=len(K), freq="min")
LEVELS = np.random.default_rng(0).permutation(100)[:12] + 0.5
IRREGULAR = np.repeat(LEVELS, [7, 31, 12, 40, 9, 25, 16, 5, 33, 20, 11, 31])
ON_A_TIMER = LEVELS.repeat(20)

SAVED = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t", lineterminator="\r\n"),
    "german.csv": lambda frame, path: frame.to_csv(
        path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", encoding="utf-8-sig"
    ),
    "quoted.csv": lambda frame, path: frame.to_csv(path, index=False, quoting=1),
    "titled.csv": lambda frame, path: path.write_text("Unit 7\n\n" + frame.to_csv(index=False)),
    "reordered.csv": lambda frame, path: frame.iloc[:, ::-1].to_csv(path, index=False),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.fixture
def read(tmp_path):
    def read(frame, form="csv", **options):
        SAVED[form](frame, path := tmp_path / f"plant.{form}")
        return tsi.read(path, **{"inputs": "valve", "outputs": "temp", "time": "time"} | options)

    return read


def wide(valve=IRREGULAR):
    temp = np.round(20 + lfilter([0, 0.03], [1, -0.9], valve), 2)
    return pd.DataFrame({"time": STAMPS, "valve": valve, "temp": temp})


def on_change(frame, name="valve"):
    return frame.assign(**{name: frame[name].where(frame[name].diff() != 0)})


def long(frame):
    melted = frame.melt("time", var_name="tag").dropna()
    return melted.sort_values("time", kind="stable", ignore_index=True)


def assert_is(data, frame):
    assert (data.input_names, data.output_names, data.dt) == (("valve",), ("temp",), 60)
    np.testing.assert_array_equal(np.c_[data.u, data.y], frame[["valve", "temp"]])


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("time", ["time", None])
def test_a_long_table_gives_the_wide_ones_record(read, form, time):
    assert_is(read(long(wide()), form, time=time), wide())


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("valve", [IRREGULAR, ON_A_TIMER], ids=["irregular", "on a timer"])
def test_an_input_that_is_logged_on_change_is_held(read, form, valve):
    with pytest.warns(UserWarning, match="'valve' seems to be logged only when it changes"):
        assert_is(read(on_change(wide(valve)), form), wide(valve))
    assert_is(read(on_change(wide(valve)), form, hold="VALVE"), wide(valve))


@pytest.mark.parametrize("valve", [IRREGULAR, ON_A_TIMER], ids=["irregular", "on a timer"])
@pytest.mark.parametrize("order", ["time", "tag"])
def test_a_tag_that_is_logged_on_change_is_held(read, valve, order):
    frame = long(on_change(wide(valve))).sort_values(order, kind="stable")
    with pytest.warns(UserWarning, match="only when it changes|stamps of their own"):
        assert_is(read(frame), wide(valve))


def test_a_dataframe_is_read_like_its_file():
    assert_is(tsi.read(long(wide()).set_index(["time", "tag"]), "valve", "temp"), wide())
    assert_is(tsi.read(on_change(wide()).set_index("time"), "valve", "temp", hold=0), wide())


def test_other_tags_and_columns_do_not_matter(read):
    frame = long(wide().assign(mode="AUTO", flow="Bad")).assign(unit="-", id=7, Quality="Good")
    frame["tag"] = " " + frame["tag"].mask(frame.index == 0, "VALVE")
    assert_is(read(frame.sort_values(["time", "tag"]), inputs="Valve"), wide())


def test_tags_may_be_numbers_and_other_dates_may_stand_beside_the_stamps(read):
    frame = long(wide()).replace({"valve": 101, "temp": 102})
    frame.insert(0, "exported", "2024-02-03 09:00")
    data = read(frame, inputs="101", outputs="102", time=None)
    assert_is(data.rename(["valve"], ["temp"]), wide())


def test_a_first_row_with_a_status_is_not_the_header(read):
    frame = long(wide())[["tag", "time", "value"]].astype({"value": object})
    frame.loc[0, "value"] = "Bad"
    with pytest.raises(DataError, match="row 2 of column 'value' holds 'Bad'"):
        read(frame, time=None)


def test_a_long_table_may_run_backwards(read):
    with pytest.warns(UserWarning, match="reversed"):
        assert_is(read(long(wide())[::-1]), wide())


@pytest.mark.parametrize("missing", [(), "Bad"])
def test_values_of_bad_quality_are_missing(read, missing):
    frame = long(wide()).assign(quality="Good")
    frame.loc[21, ["value", "quality"]] = 0, "Bad"
    with pytest.warns(UserWarning, match="1 value.* bad quality"):
        data = read(frame, missing=missing)
    assert np.flatnonzero(data.y.isnan()).tolist() == [10]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"outputs": "tmp"}, "no tag 'tmp'.*'tag' holds 'valve', 'temp'"),
        ({}, {"inputs": None, "outputs": "tmp"}, "no column 'tmp'.*'tag' holds 'valve', 'temp'"),
        ({}, {"time": False}, "matched by their stamps"),
        ({}, {"dt": 120}, "contradicts"),
        ({"value": ["oops"] + [1] * 479}, {}, "row 2 of column 'value' holds 'oops'"),
        ({"time": np.r_[0:470, 0:10]}, {}, "tag 'valve': time runs backwards at row 472"),
    ],
)
def test_faults_of_a_long_table(read, change, options, message):
    with pytest.raises(DataError, match=message):
        read(long(wide()).assign(**change), **options)


def test_two_columns_of_numbers_are_not_guessed_between(read):
    with pytest.raises(DataError, match="may be in 'low', 'high'"):
        read(long(wide()).rename(columns={"value": "low"}).assign(high=1.5))


@pytest.mark.parametrize("form", ["csv", "xlsx"])
@pytest.mark.parametrize("mark", ["NaN", "Bad", -9999])
def test_a_mark_is_never_held_over(read, form, mark):
    frame = on_change(wide()).astype({"valve": object})
    frame.loc[20, "valve"] = mark
    expected = wide().assign(valve=np.where((K >= 20) & (K < 38), NAN, IRREGULAR))
    assert_is(read(frame, form, hold="valve", missing=["Bad", -9999]), expected)


@pytest.mark.parametrize("form", ["dropped rows", "empty rows", "long"])
@pytest.mark.parametrize("valve", [IRREGULAR, ON_A_TIMER], ids=["irregular", "on a timer"])
def test_nothing_is_held_through_an_outage(read, form, valve):
    off = (K >= 65) & (K < 75)
    frame, expected = on_change(wide(valve)), wide(valve)
    frame.loc[off, "temp"] = expected.loc[off, ["valve", "temp"]] = NAN
    frame = {"dropped rows": frame[~off], "empty rows": frame, "long": long(frame)}[form]
    with pytest.warns(UserWarning):
        assert_is(read(frame), expected)


def test_outputs_are_held_only_when_named(read):
    full = wide().round({"temp": 0})
    frame = on_change(full, "temp")
    assert_is(read(frame), frame)
    assert_is(read(frame, hold="temp"), full)


def test_a_table_with_rows_only_for_changes_needs_the_sample_time(read):
    full = wide().round({"temp": 0})
    frame = on_change(on_change(full), "temp").dropna(how="all", subset=["valve", "temp"])
    with pytest.warns(UserWarning, match="resampled|skip"):
        data = read(frame, hold=["valve", "temp"], dt=60)
    assert_is(data, full[: frame.index[-1] + 1])


@pytest.mark.parametrize(
    ("valve", "logged", "evidence"),
    [
        (IRREGULAR, np.random.default_rng(0).random(len(K)) < 0.5, "same value twice"),
        (np.sin(0.1 * K), K % 5 == 0, "regular intervals"),
        (np.random.default_rng(0).normal(size=len(K)), K % 2 == 0, "regular intervals"),
        (np.random.default_rng(0).normal(size=len(K)), K % 20 == 0, "regular intervals"),
    ],
)
def test_empty_cells_that_may_be_missing_data_name_the_option(read, valve, logged, evidence):
    frame = wide(valve.round(3))
    frame["valve"] = frame["valve"].where(logged)
    with pytest.raises(DataError, match=f"{evidence}.*hold='valve'.*hold=False"):
        read(frame)
    assert_is(read(frame, hold=False), frame)
    assert_is(read(frame, hold="valve"), frame.ffill())


def test_a_tag_with_repeats_and_no_rate_names_the_option(read):
    frame = on_change(wide())
    frame.loc[[8, 9, 10, 80], "valve"] = IRREGULAR[[8, 9, 10, 80]]
    with pytest.raises(DataError, match=r"no steady rate.*hold='valve'"):
        read(long(frame))


def test_a_few_empty_cells_are_missing_data(read):
    frame = wide(np.sin(K).round(5))
    frame.loc[[9, 100], "valve"] = NAN
    assert_is(read(frame), frame)
    frame.loc[100:, "valve"] = NAN
    with pytest.warns(UserWarning, match="141 empty cells of 'valve' were read as missing.*hold="):
        assert_is(read(frame), frame)


def test_only_a_chosen_channel_can_be_held(read):
    with pytest.raises(SettingError, match="'pump', which is not a chosen"):
        read(wide(), hold="pump")
