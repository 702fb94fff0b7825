"""The rows' order and spacing, where the caller names no time column or it runs backwards."""

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import torchsysid as tsi
from torchsysid.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

K = np.arange(240)
JITTER = np.random.default_rng(0).uniform(-1, 1, len(K))
NIGHT = pd.date_range("2024-03-01 23:00", periods=len(K), freq="30s")
DAYS = pd.date_range("2024-01-01", periods=len(K))

# Evenly spaced rows, whose stamps are fine enough to show that some were dropped.
EVEN = {
    "count": {"t": K},
    "seconds": {"Time (s)": K * 0.1},
    "suffix": {"TIMESTAMP_ms": 1_700_000_000_000 + 250 * K},
    "nanoseconds": {"time stamp": 1_700_000_000_000_000_000 + 100 * K},
    "brackets": {"T [min]": K / 4},
    "slash": {"t/µs": K * 20},
    "jitter": {"time": 0.1 * (K + 0.1 * JITTER)},
    "rounded": {"time": np.round(K / 3, 1)},
    "packed": {"timestamp": NIGHT.strftime("%Y%m%d%H%M%S").astype(int)},
    "iso": {"when": NIGHT},
    "zoned": {"when": NIGHT.tz_localize("Asia/Kolkata")},
    "day first": {"Zeit": NIGHT.strftime("%d.%m.%Y %H:%M:%S")},
    "either order": {"day": DAYS.strftime("%m/%d/%y")},
    "past midnight": {"clock": NIGHT.strftime("%H:%M:%S")},
    "date and clock": {"day": NIGHT.strftime("%d/%m/%Y"), "clock": NIGHT.strftime("%H:%M:%S")},
    "beside other dates": {"calibrated": DAYS[(K > 9) * 7 + (K > 20) * 90], "time": K},
    "stamps absent": {"time": np.where(K % 50 == 7, np.nan, K)},
    "stamps faulty": {"when": np.where(K == 7, "Bad", NIGHT.astype(str))},
}
each_even = pytest.mark.parametrize("columns", EVEN.values(), ids=EVEN)


@pytest.fixture
def read(tmp_path):
    """Write some rows of a table whose output counts the samples, and read them."""

    def read(columns, rows=K, suffix=".csv", **options):
        path = tmp_path / f"plant{suffix}"
        frame = pd.DataFrame({**columns, "u": -K, "y": K}).iloc[rows]
        arrays = {name: frame[name].to_numpy() for name in frame}
        match suffix:
            case ".csv":
                frame.to_csv(path, index=False)
            case ".xlsx":
                frame.to_excel(path, index=False)
            case ".parquet":
                frame.set_index(next(iter(columns))).to_parquet(path)
            case ".npz":
                np.savez(path, **arrays)
            case ".mat":
                savemat(path, arrays)
        return tsi.read(path, **{"inputs": "u", "outputs": "y"} | options)

    return read


def samples(data):
    np.testing.assert_array_equal(data.u, -data.y)
    return data.y[:, 0].tolist()


@each_even
def test_even_rows_are_read_in_silence_and_set_no_sample_time(read, columns):
    data = read(columns)
    assert (samples(data), data.dt) == (K.tolist(), None)
    assert read(columns, dt=7).dt == 7


@each_even
def test_newest_first_is_reversed(read, columns):
    with pytest.warns(UserWarning, match=r"plant\.csv: .* reversed.*time=False") as caught:
        data = read(columns, K[::-1])
    assert (samples(data), data.dt) == (K.tolist(), None)
    assert [warning.filename for warning in caught] == [__file__]


@each_even
@pytest.mark.parametrize("order", [1, -1])
def test_dropped_rows_are_refused_unless_the_check_is_off(read, columns, order):
    rows = np.delete(K, range(110, 130))[::order]
    with pytest.raises(DataError, match=r"at row 112, .*Pass time=.* or time=False"):
        read(columns, rows)
    assert samples(read(columns, rows, time=False)) == rows.tolist()


@pytest.mark.parametrize(
    ("suffix", "stamps"),
    [(suffix, K * 0.5) for suffix in (".xlsx", ".parquet", ".npz", ".mat")]
    + [(suffix, NIGHT) for suffix in (".xlsx", ".parquet", ".npz")]
    + [(".xlsx", NIGHT.time), (".parquet", DAYS.date), (".parquet", NIGHT - NIGHT[0])],
)
def test_every_format_is_checked(read, suffix, stamps):
    with pytest.warns(UserWarning, match="reversed"):
        assert samples(read({"time": stamps}, K[::-1], suffix)) == K.tolist()
    with pytest.raises(DataError, match="time='time'"):
        read({"time": stamps}, np.delete(K, 100), suffix)


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ({"t": K}, K[K % 4 != 2]),
        ({"t": K}, np.insert(K, 100, 100)),
        ({"t": K**1.5}, K),
        ({"when": NIGHT}, np.r_[K[100:], K[:100]]),
        ({"t": K, "when": NIGHT.where(K < 100, NIGHT + pd.Timedelta("1h"))}, K),
        ({"day": DAYS[(K >= 120) * 2], "clock": NIGHT.strftime("%H:%M:%S")}, K),
    ],
    ids=["every fourth", "repeated", "irregular", "unsorted", "beside a count", "a lost day"],
)
def test_other_uneven_rows(read, columns, rows):
    with pytest.raises(DataError, match="not evenly spaced"):
        read(columns, rows)


@pytest.mark.parametrize(
    "columns",
    [
        {"T": 20 + JITTER},
        {"T (°C)": 80 * 0.99**K},
        {"Ts": -K},
        {"time constant": -K},
        {"t": 0.1},
        {"t": np.where(K % 3, "open", "shut")},
        {"started": "2024-03-01 10:00"},
        {"serviced": DAYS[K].where(np.isin(K, [3, 10, 200]))},
        {"lap": [f"00:{k * 7 % 60:02}:00" for k in K]},
        {"time": K, "T": 80 * 0.99**K},
        {"T": 80 * 0.99**K, "time": K},
    ],
    ids=lambda columns: ",".join(columns),
)
def test_columns_that_are_not_time_are_left_alone(read, columns):
    assert samples(read(columns)) == K.tolist()


@pytest.mark.parametrize(
    ("columns", "note"),
    [
        ({"when": NIGHT.floor("3min")}, "Several rows share each stamp in 'when'"),
        ({"t": K // 2}, "Several rows share each stamp in 't'"),
        ({"timestamp": NIGHT[0]}, "every row has the same stamp"),
    ],
)
def test_stamps_that_rows_share_draw_a_warning(read, columns, note):
    with pytest.warns(UserWarning, match=f"{note}.*time=False"):
        assert samples(read(columns)) == K.tolist()
    assert samples(read(columns, time=False)) == K.tolist()


def test_a_chosen_channel_is_not_time(read):
    assert read({"T": -K}, outputs="T").y[:, 0].tolist() == (-K).tolist()


def test_a_sample_time_tells_rounded_stamps_from_dropped_rows(read):
    assert len(read({"t": np.round(K * 1.4)}, dt=1.4)) == len(K)
    with pytest.raises(DataError, match="not evenly spaced"):
        read({"t": np.round(K * 1.4)}, dt=1)


def test_only_the_time_of_the_same_structure_and_length_counts(tmp_path):
    runs = {"t": K[:9] ** 2, "a": {"t": -K, "y": -K}, "b": {"t": K, "y": -K}}
    savemat(tmp_path / "runs.mat", runs)
    assert tsi.read(tmp_path / "runs.mat", outputs="b.y").y[-1] == -K[-1]
    with pytest.warns(UserWarning, match="reversed"):
        assert tsi.read(tmp_path / "runs.mat", outputs="a.y").y[0] == -K[-1]


def test_stamps_that_cannot_be_read_draw_a_warning(read):
    with pytest.warns(UserWarning, match="not checked.*row 2.*time=False"):
        assert samples(read({"time": NIGHT.strftime("%Hh%Mm%Ss")})) == K.tolist()


@pytest.mark.parametrize(("stamps", "dt"), [(K * 0.5, 0.5), (NIGHT, 30)])
def test_a_named_time_column_is_reversed_with_its_gaps(read, stamps, dt):
    with pytest.warns(UserWarning, match="reversed|skip 2 of"):
        data = read({"x": stamps}, np.delete(K, [5, 6])[::-1], time="x")
    assert data.dt == dt
    np.testing.assert_array_equal(data.u[:, 0], -K)
    np.testing.assert_array_equal(data.y[:, 0], np.where(np.isin(K, [5, 6]), np.nan, K))


def test_newest_first_across_a_clock_change(read):
    local = pd.date_range("2024-10-27", periods=len(K), freq="5min", tz="Europe/Paris")
    with pytest.warns(UserWarning, match="reversed"):
        data = read({"x": local.tz_localize(None)}, K[::-1], time="x", timezone="Europe/Paris")
    assert (samples(data), data.dt) == (K.tolist(), 300)


def test_false_is_not_position_zero(read):
    assert (read({"t": K}, time=0).dt, read({"t": K}, time=False).dt) == (1, None)
    with pytest.raises(SettingError):
        read({"t": K}, time=False, time_unit="s")
