"""Stamps that jitter, skip, repeat or change their rate, and files that are joined on time."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.errors import DataError, TooLargeError

pytestmark = pytest.mark.filterwarnings("error")

NAN = np.nan
K = np.arange(2000)
RANDOM = np.random.default_rng(0).uniform(-1, 1, (2, len(K)))
JITTERED = np.r_[0, K[1:] + 0.3 * RANDOM[0, 1:]]


def wave(t):
    return np.sin(0.05 * t)


def read(t, u=None, y=None, note="resampled", **options):
    """The record of one table, which must come with exactly one note."""
    t = np.asarray(t, float)
    frame = pd.DataFrame({"t": t, "u": wave(t) if u is None else u})
    frame["y"] = wave(t) if y is None else y
    with pytest.warns(UserWarning, match=note) as caught:
        data = tsi.read(frame, "u", "y", "t", **options)
    assert [warning.filename for warning in caught] == [__file__]
    return data


def missing(signal):
    return np.flatnonzero(signal.isnan()).tolist()


@pytest.mark.parametrize(
    "steps",
    [
        np.diff(JITTERED),
        1 + 0.8 * RANDOM[0],
        np.random.default_rng(0).choice([8, 12, 12, 12, 16], 300) / 12,
        np.random.default_rng(0).exponential(1, 5000),
        np.tile([0.1, 1.9], 500),
        np.linspace(0.9, 1.1, 1000),
    ],
    ids=["jitter", "wide", "ticks", "poisson", "pairs", "drift"],
)
def test_a_steady_mean_step_is_evident_however_single_steps_scatter(steps):
    data = read(100 + np.r_[0, steps.cumsum()])
    assert data.dt == pytest.approx(1, rel=0.06)
    truth = wave(100 + data.dt * np.arange(len(data)))
    assert np.nanmax(abs(data.y[:, 0].numpy() - truth)) < 0.005
    assert np.nanmax(abs(data.u[:, 0].numpy() - truth)) < 0.06
    assert data.y.isnan().double().mean() < 0.35


def test_dropped_rows_among_jitter_keep_the_loggers_step():
    kept = RANDOM[1] > -0.8
    data = read(JITTERED[kept], note="resampled.*filled in at 2.*Outputs are missing")
    assert data.dt == 1
    assert set(missing(data.y)) <= set(K[~kept]) and len(missing(data.y)) > 0.9 * (~kept).sum()
    assert len(missing(data.u)) < 10


@pytest.mark.parametrize("dt", [0.7, 1, 7.5])
def test_a_pulse_keeps_its_area(dt):
    u = np.isin(K, [100, 555, 1200]) * 5.0
    data = read(JITTERED, u, dt=dt)
    assert data.u.sum() * dt == pytest.approx(u[:-1] @ np.diff(JITTERED), rel=1e-3)
    assert data.u.min() == 0


def test_short_holes_in_an_input_are_filled_and_their_outputs_are_not():
    u = np.r_[[1.0] * 20, [5.0] * 40]
    dropped = [5, 6, 7, 19, 20, 21, 40, 41, 42, 43]
    data = read(np.delete(K[:60], dropped), np.delete(u, dropped), note="skip 10 of 60.* at 6 of")
    assert (missing(data.y), missing(data.u)) == (dropped, [40, 41, 42, 43])
    assert data.u[4:9, 0].tolist() == [1] * 5
    assert data.u[18:23, 0].tolist() == [1, 2, 3, 4, 5]


def test_every_fourth_row_dropped_is_not_taken_for_rounded_stamps():
    u = np.random.default_rng(0).uniform(0, 80, 20).repeat(20)
    y = 22 + lfilter([0, 0.6 * 0.05], [1, -0.95], u)
    kept = K[:400] % 4 != 2
    data = read(K[:400][kept], u[kept], y[kept], note="skip 100.*rounded, pass dt=1.33")
    np.testing.assert_array_equal(data.u[:, 0], u)
    np.testing.assert_array_equal(data.y[:, 0], np.where(kept, y, NAN))


@pytest.mark.parametrize("dropped", [[], [5, 900, 901]])
def test_rows_stay_as_they_are_if_the_outputs_show_that_only_the_stamps_jitter(dropped):
    y = wave(4 * K) + 0.03 * RANDOM[1]
    t, kept = (np.delete(values, dropped) for values in (0.0123 * JITTERED, y))
    data = read(t, kept, kept, "only the stamps jitter")
    assert data.dt == 0.0123
    np.testing.assert_array_equal(data.y[:, 0], np.where(np.isin(K, dropped), NAN, y))


@pytest.mark.parametrize("dt", [None, 4])
def test_nothing_is_invented_in_an_outage(dt):
    t = np.delete(JITTERED, range(500, 600))
    data = read(t, dt=dt)
    grid = data.dt * np.arange(len(data))
    assert missing(data.y) == np.flatnonzero((t[499] < grid) & (grid < t[500])).tolist()
    assert (
        missing(data.u) == np.flatnonzero((t[499] + 1 < grid + data.dt) & (grid < t[500])).tolist()
    )


def test_marked_values_stay_missing():
    values = np.where(K == 700, "Bad", wave(JITTERED).astype(str))
    data = read(JITTERED, values, values, missing="Bad")
    assert missing(data.y) == [700] and 700 in missing(data.u) and len(missing(data.u)) <= 3


def test_a_slow_output_keeps_one_sample_for_each_measurement():
    data = read(JITTERED, y=np.where(K % 10, NAN, wave(JITTERED)))
    assert np.flatnonzero(~data.y.isnan()).tolist() == K[::10].tolist()


CYCLER = np.r_[0:20, 20:23:0.1, 23:33, 33:700:60]


@pytest.mark.parametrize(
    "t",
    [
        CYCLER,
        np.r_[K, 2000 + 1.5 * K],
        np.r_[JITTERED, 2000 + 2 * JITTERED],
        np.r_[K, 2000:2600:60],
    ],
)
def test_a_changing_rate_asks_for_the_sample_time(t):
    with pytest.raises(DataError, match=r"rate of 'u' changes.*Pass dt=") as caught:
        tsi.read(pd.DataFrame({"t": t, "u": t, "y": t}), "u", "y", "t")
    assert "time=False" not in str(caught.value)


def test_a_changing_rate_is_resampled_to_the_sample_time():
    data = read(CYCLER, np.where((CYCLER > 20.45) & (CYCLER < 23), -10, 0), dt=1)
    assert (len(data), data.dt, missing(data.u)) == (694, 1, [])
    np.testing.assert_allclose(data.u[19:24, 0], [0, -5, -10, -10, 0])
    assert np.flatnonzero(~data.y.isnan()).tolist() == [*range(33), *range(33, 700, 60)]


@pytest.mark.parametrize(
    ("t", "options", "error", "message"),
    [
        (K, {"time": "t", "dt": 2}, DataError, "dt=2 contradicts"),
        (JITTERED, {"time": "t", "dt": 0.1}, DataError, "finer than the smallest step"),
        (JITTERED, {"time": "t", "dt": 1e4}, DataError, "longer than"),
        (JITTERED, {"dt": 1}, DataError, "not evenly spaced"),
        (np.r_[JITTERED, 1e9], {"time": "t"}, DataError, "jumps by 9.9.*row 2001"),
        (np.r_[JITTERED, 1e9], {"time": "t", "dt": 1}, DataError, "jumps by"),
        (np.r_[0, 1e-9, K[1:]], {"time": "t", "dt": 1e-9}, TooLargeError, r"2e\+12 samples.*limit"),
    ],
)
def test_a_sample_time_that_cannot_be_used(t, options, error, message):
    with pytest.raises(error, match=message):
        tsi.read(pd.DataFrame({"t": t, "y": t}), outputs="y", **options)


def test_a_step_between_two_rows_at_the_start_is_kept():
    data = read([0, 0, 1, 2, 3], [0, 40, 40, 40, 40], [22, 22, 23, 24, 25], "one sample earlier")
    assert (data.dt, data.u[:, 0].tolist()) == (1, [0, 40, 40, 40, 40])
    assert data.y[:, 0].tolist() == [22, 22, 23, 24, 25]


def test_of_two_rows_around_a_later_step_the_second_counts():
    t, u = [0, 1, 2, 2, 3, 4, 4, 5], [0, 0, 0, 9, 9, 9, 3, 3]
    data = read(t, u, t, "2 row.* from row 4.*the last counts")
    assert (data.dt, data.u[:, 0].tolist()) == (1, [0, 0, 9, 9, 3, 3])


def test_a_table_with_every_row_twice():
    t = K.repeat(2)
    assert read(t, note="2,000 row").y[:, 0].tolist() == wave(K).tolist()
    with pytest.raises(DataError, match=r"row 2 repeats the stamp and the values.*time='t'"):
        tsi.read(pd.DataFrame({"t": t, "y": wave(t)}), outputs="y")


def test_a_coarse_clock_with_an_outage_is_spread_over_its_ticks():
    t = np.delete(K / 4, range(400, 600))
    frame = pd.DataFrame({"t": np.floor(t), "y": wave(t)})
    with pytest.warns(UserWarning, match="spread evenly|skip 200"):
        data = tsi.read(frame, outputs="y", time="t", dt=0.25)
    np.testing.assert_array_equal(data.y[:, 0], np.where((K >= 400) & (K < 600), NAN, wave(K / 4)))


def test_the_interpolation_does_not_depend_on_the_blocks_it_is_done_in():
    t = np.arange(300_000) + np.random.default_rng(0).uniform(0, 0.5, 300_000)
    t[[0, 250_000]] = 0, 250_000
    whole, tail = read(t, dt=1), read(t[250_000:], dt=1)
    np.testing.assert_allclose(whole.u[250_002:], tail.u[2:], atol=1e-9)
    np.testing.assert_allclose(whole.y[250_002:], tail.y[2:], atol=1e-9)


@pytest.fixture
def topics(tmp_path):
    """A command and a rate, each sampled by itself. The plant has gain 1 and a lag of 78 ms."""
    rng = np.random.default_rng(0)
    command = rng.uniform(-1, 1, 200).repeat(25)
    rate = lfilter([0, 0.05], [1, -0.95], command)
    for name, values, steps in (("rate", rate, [2, 3, 3, 4]), ("command", command, [5, 5, 6])):
        ticks = rng.choice(steps, len(values)).cumsum()
        ticks = ticks[ticks < len(values)]
        frame = pd.DataFrame({"t": 90_000_000 + 4000 * ticks, name: values[ticks], "seq": ticks})
        frame.to_csv(tmp_path / f"{name}_log.csv", index=False)
    return [tmp_path / "rate_log.csv", tmp_path / "command_log.csv"]


@pytest.mark.parametrize(("dt", "expected"), [(None, 0.012), (0.02, 0.02)])
def test_joined_files_give_the_plant(topics, dt, expected):
    with pytest.warns(UserWarning, match=r"rate_log.csv, .*command_log.csv: .*samples at dt="):
        data = tsi.read(topics, "command", "rate", "t", dt, time_unit="us")
    u, y = data.u[:, 0].numpy(), data.y[:, 0].numpy()
    pole, gain = np.linalg.lstsq(np.c_[y[:-1], u[:-1]], y[1:])[0]
    assert data.dt == pytest.approx(expected, rel=0.02)
    assert gain / (1 - pole) == pytest.approx(1, abs=0.06)
    assert -data.dt / np.log(pole) == pytest.approx(0.078, rel=0.1)


def join(*frames, **options):
    with pytest.warns(UserWarning, match="time that all cover"):
        return tsi.read(list(frames), **{"inputs": "u", "outputs": "y", "time": "t"} | options)


def test_the_grid_is_the_time_that_all_files_cover():
    u, y = pd.DataFrame({"t": K[30:], "u": K[30:]}), pd.DataFrame({"t": K[:90], "y": -K[:90]})
    data = join(u, y)
    assert (data.dt, data.u[:, 0].tolist()) == (1, K[30:90].tolist())
    assert data.y.equal(-data.u)
    coarse = join(y, u, dt=4)
    assert (coarse.u[:2, 0].tolist(), coarse.y[:2, 0].tolist()) == ([31.5, 35.5], [-30, -34])


def test_slower_files_are_held_if_inputs_and_left_missing_if_outputs():
    fast, slow = pd.DataFrame({"t": K[:100], "y": K[:100]}), pd.DataFrame({"t": K[:100:5]})
    data = join(fast, slow.assign(u=slow.t), slow.assign(lab=slow.t), outputs=["y", "lab"])
    np.testing.assert_array_equal(data.u[:, 0], K[:96] // 5 * 5)
    np.testing.assert_array_equal(data.y[:, 1], np.where(K[:96] % 5, NAN, K[:96]))


def test_a_slow_input_of_another_clock_is_held_if_commands_and_interpolated_if_smooth():
    y, t = pd.DataFrame({"t": K, "y": K}), K[:-20:20] + 0.5
    commands = join(y, pd.DataFrame({"t": t, "u": RANDOM[0, : len(t)]}))
    np.testing.assert_array_equal(commands.u[:, 0], RANDOM[0, : len(t)].repeat(20))
    ramp = pd.DataFrame({"t": t, "u": t})
    np.testing.assert_allclose(join(y, ramp).u[:100, 0], K[:100] + 1)
    np.testing.assert_array_equal(join(y, ramp, hold="u").u[:100, 0], t[:5].repeat(20))


def test_dates_in_nanoseconds_and_in_other_zones_are_joined_exactly():
    index = pd.date_range("2024-03-01", periods=50, freq="100ns", tz="UTC")
    u = pd.DataFrame({"u": K[:50]}, index.tz_convert("Asia/Kolkata"))
    data = join(u, pd.DataFrame({"when": index, "y": K[:50]})[7:], time="when")
    assert (data.dt, data.u[0].item(), len(data)) == (1e-7, 7, 43) and data.u.equal(data.y)


def test_a_name_in_two_files_takes_its_files_name(topics):
    with pytest.raises(DataError, match=r"'seq' is in more than one file.*'rate_log.seq'"):
        tsi.read(topics, "command", "seq", "t")
    data = join(*topics, inputs="command_log.seq", outputs="Rate_log.seq")
    assert (data.input_names, data.output_names) == (("command_log.seq",), ("rate_log.seq",))


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"t": K + 5000, "y": K}, {}, "no time in common: 'u' ends 3001 before 'y' starts"),
        ({"t": pd.to_datetime(K, unit="s"), "y": K}, {}, "dates without a zone and numbers"),
        ({"t": K, "y": K}, {"time": None}, "joined on time: name its column with time="),
        ({"s": K, "y": K}, {}, "no column 't'"),
        ({"t": K, "z": K}, {}, "no column 'y'. In DataFrame: The columns are 't', 'u'. In"),
        ({"t": K, "z": K}, {"inputs": None, "outputs": "u"}, "none of the chosen channels"),
    ],
)
def test_files_that_cannot_be_joined(second, options, message):
    frames = [pd.DataFrame({"t": K, "u": K}), pd.DataFrame(second)]
    with pytest.raises(DataError, match=message):
        tsi.read(frames, **{"inputs": "u", "outputs": "y", "time": "t"} | options)
