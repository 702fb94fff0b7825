"""Time columns: the sample time, gaps, and what is refused."""

import re

import numpy as np
import pandas as pd
import pytest

import torchsysid as tsi
from torchsysid.errors import DataError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

K = np.arange(400)
JITTER = np.random.default_rng(0).uniform(-1, 1, len(K))
NIGHT = pd.date_range("2024-03-01 23:00", periods=400, freq="30s")


@pytest.fixture
def read(tmp_path):
    def read(stamps, **options):
        path = tmp_path / "plant.csv"
        pd.DataFrame({"t": stamps, "y": range(len(stamps))}).to_csv(path, index=False)
        return tsi.read(path, outputs="y", time="t", **options)

    return read


def gaps(data):
    return np.flatnonzero(data.y.isnan()).tolist()


@pytest.mark.parametrize(
    ("stamps", "options", "dt"),
    [
        (K * 0.1, {}, 0.1),
        (K / 51200, {}, 1 / 51200),
        (1.7e9 + K * 0.001, {}, 0.001),
        (0.1 * (K + 0.1 * JITTER), {}, 0.1),
        (np.cumsum(2 + 0.1 * JITTER), {}, pytest.approx(2, rel=5e-3)),
        (np.round(K / 3, 1), {}, pytest.approx(1 / 3, rel=1e-3)),
        (np.round(K / 610.35, 3), {}, pytest.approx(1 / 610.35, rel=2e-3)),
        (np.round(K * 1.4), {"dt": 1.4}, 1.4),
        (K // 10, {"dt": 0.1}, 0.1),
        (1_700_000_000_000 + 250 * K, {"time_unit": "ms"}, 0.25),
        (1_700_000_000_000_000_000 + 100 * K, {"time_unit": "ns"}, 1e-7),
        (np.round(45352 + K / 8640, 10), {"time_unit": "d"}, 10),
        (pd.date_range("2024-03-01", periods=400, freq="20ms"), {}, 0.02),
        (NIGHT.tz_localize("Asia/Kolkata"), {}, 30),
        (NIGHT.strftime("%d/%m/%Y %H:%M:%S"), {}, 30),
        (NIGHT.strftime("%m/%d/%y %I:%M:%S %p"), {}, 30),
        (NIGHT.strftime("%d.%m.%Y %H:%M:%S,250"), {}, 30),
        (NIGHT.strftime("%d %b %Y %H:%M:%S +0100"), {}, 30),
        (NIGHT.strftime("%Y%m%d%H%M%S"), {"time_format": "%Y%m%d%H%M%S"}, 30),
        (NIGHT.strftime("%H:%M:%S"), {}, 30),
        (NIGHT.strftime("%Y-%m-%dT%H:%M:%S UTC"), {}, 30),
        (["2024-03-01 23:00", "2024-03-01 24:00", "2024-03-02 01:00"], {}, 3600),
        (["31.12.2024 23:30:00", "31.12.2024 24:00:00", "01.01.2025 00:30:00"], {}, 1800),
        ([" 01/01  23:00:00", " 01/01  24:00:00", " 01/02  01:00:00"], {}, 3600),
        (["23:00", "24:00", "01:00", "02:00"], {}, 3600),
        (NIGHT.strftime("%d/%m %H:%M:%S"), {}, 30),
        (NIGHT.strftime("%d.%m. %H:%M:%S"), {}, 30),
        (NIGHT.strftime("%b %e %H:%M:%S"), {}, 30),
        (NIGHT.strftime("%m-%d %H:%M:%S"), {"time_format": "%m-%d"}, 30),
        (pd.date_range("2023-12-01", periods=360).strftime("%d-%b"), {}, 86400),
        (pd.date_range("2022-12-01", periods=300).strftime("%m/%d"), {}, 86400),
        ([f"{hour}:30:00" for hour in K], {}, 3600),
        ([f"{k // 24}d {k % 24:02}:00:00.00" for k in K], {}, 3600),
        (pd.to_timedelta(K, "h"), {}, 3600),
        (["01/02/2024", "01/03/2024", "01/04/2024"], {"time_format": "%m/%d/%Y"}, 86400),
    ],
)
def test_sample_time(read, stamps, options, dt):
    data = read(stamps, **options)
    assert data.dt == dt
    assert data.y[:, 0].tolist() == list(range(len(stamps)))


@pytest.mark.parametrize("stamps", [K, K * 0.1, K + 0.1 * JITTER, NIGHT.to_numpy()])
@pytest.mark.parametrize("dropped", [[200], [1, 7, 8, *range(50, 150)], list(range(5, 399, 10))])
def test_dropped_samples_become_gaps(read, stamps, dropped):
    with pytest.warns(UserWarning, match=f"skip {len(dropped)} of 400 samples"):
        data = read(np.delete(stamps, dropped))
    assert (len(data), gaps(data)) == (400, dropped)
    assert data.y[-1, 0] == 399 - len(dropped)


def test_logging_may_restart_at_any_phase(read):
    with pytest.warns(UserWarning, match="skip 10 of"):
        data = read(np.r_[K[:50], 60.45 + K[:50]])
    assert (data.dt, gaps(data)) == (1, list(range(50, 60)))


def test_date_and_clock_columns(tmp_path):
    path = tmp_path / "log.txt"
    path.write_text("date clock y\n31.12.2023 23:59:58 1\n01.01.2024 00:00:00 2\nNA NA NA\n")
    data = tsi.read(path, outputs="y", time=["date", "clock"])
    assert (data.dt, data.y.tolist()) == (2, [[1], [2]])


@pytest.mark.parametrize("day", ["2024-03-31", "2024-10-27"])
def test_clock_changes(read, day):
    zoned = pd.date_range(day, periods=30, freq="10min", tz="Europe/Paris")
    for data in read(zoned), read(zoned.tz_localize(None), timezone="Europe/Paris"):
        assert (data.dt, len(data)) == (600, 30)


@pytest.mark.parametrize(
    ("stamps", "message"),
    [
        (1_700_000_000_000 + 250 * K, "time_unit='ms'"),
        (45352 + K / 8640, "time_unit='d'"),
        (["2024-03-31 01:40", "2024-03-31 01:50", "2024-03-31 03:00"], "row 4.*timezone="),
    ],
)
def test_doubtful_readings_warn(read, stamps, message):
    with pytest.warns(UserWarning) as caught:
        read(stamps)
    assert re.search(message, str(caught[0].message)) and caught[0].filename == __file__


@pytest.mark.parametrize(
    ("stamps", "options", "message"),
    [
        ([0, 1, 2, 1.5, 4], {}, "backwards at row 5"),
        ([7, 7, 7], {}, "row 3 repeats"),
        (K // 10, {}, r"dt= \(about 0.09"),
        ([0, 1, None, 3], {}, "row 4 has values but no time"),
        (np.r_[K, 400 + 2 * K], {}, "rate of 'y' changes.*Pass dt="),
        ([0, 1, 2, 3, 1e15], {}, "jumps by 1e.15 at row 6"),
        ([20240130, 20240131, 20240201], {}, "time_format='%Y%m%d',"),
        (K, {"dt": 2}, "dt=2 contradicts"),
        (["01/02/2024", "01/03/2024", "01/04/2024"], {}, "'%d/%m/%Y' or time_format='%m/%d/%Y'"),
        (["10:00:00", "10:00:61", "10:01:02"], {}, "'10:00:61' in row 3"),
        (["2024-01-01", "soon", "2024-01-03"], {}, "'soon' in row 3"),
        (["2024-01-01 00:00Z", "2024-01-01 00:01", "2024-01-01 00:02"], {}, "row 3 .*zone"),
    ],
)
def test_errors(read, stamps, options, message):
    with pytest.raises(DataError, match=message):
        read(stamps, **options)
