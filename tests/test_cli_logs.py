"""Uneven, joined, long and on-change logs on the command line, and `inspect`."""

import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.cli import main

QUICK = "--inputs valve --outputs level --family linear --order 1 --effort 0.05 --out run"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. It must end with `status`."""
    monkeypatch.chdir(tmp_path)

    def call(line, status=0):
        code, printed = main(shlex.split(line)), capsys.readouterr()
        assert code == status, printed.err
        return printed

    return call


def plant(seed=0, ticks=1):
    """A lag with gain 2, with so many rows in each unit of time."""
    rng = np.random.default_rng(seed)
    valve = rng.uniform(-1, 1, 80).repeat(rng.integers(5 * ticks, 30 * ticks, 80))[: 600 * ticks]
    pole = 0.9 ** (1 / ticks)
    level = lfilter([0, 2 * (1 - pole)], [1, -pole], valve) + rng.normal(0, 0.003, len(valve))
    return pd.DataFrame({"t": np.arange(len(valve)) / ticks, "valve": valve, "level": level})


def sampled(frame, steps, seed=0):
    rows = np.random.default_rng(seed).choice(steps, len(frame)).cumsum()
    return frame.iloc[rows[rows < len(frame)]]


def on_change(frame):
    return frame.assign(valve=frame["valve"].where(frame["valve"].diff() != 0))


def gain():
    model = tsi.load("run/model.pt")
    return (model.simulate(np.full(5, 0.5)) - model.simulate(np.full(5, -0.5)))[-1].item()


def fit(folder):
    return json.loads(Path(folder, "report.json").read_bytes())["scores"][0]["bfr"]


def test_other_uneven_files_get_the_first_ones_sample_time(cli):
    for name, steps in ("a", [7, 10, 13]), ("b", [7, 11, 14]), ("c", [8, 12, 15]):
        sampled(plant(ord(name), 10), steps).to_csv(f"{name}.csv.gz", index=False)
    printed = cli(f"identify a.csv.gz b.csv.gz --time t {QUICK}")
    assert len(re.findall(r"warning: .* resampled: \d+ samples at dt=1\.", printed.err)) == 2
    cli("validate run c.csv.gz --out checked")
    assert gain() == pytest.approx(2, rel=0.05) and fit("checked") > 85


def test_a_changing_rate_names_the_flag_that_settles_it(cli):
    frame = plant(ticks=10)
    frame[(frame["t"] < 100) | (frame["t"] % 1 == 0)].to_csv("a.csv", index=False)
    assert "Pass --dt, the sample time" in cli(f"identify a.csv --time t {QUICK}", 1).err
    cli(f"identify a.csv --time t --dt 1 {QUICK}")
    assert gain() == pytest.approx(2, rel=0.05)


def test_files_that_lack_a_channel_are_joined_with_the_next(cli):
    for day in range(3):
        sampled(plant(day, 10), [7, 10, 13])[["t", "level"]].to_csv(f"y{day}.csv", index=False)
        sampled(plant(day, 10), [15, 17], 1)[["t", "valve"]].to_csv(f"u{day}.csv", index=False)
    assert "name its column with --time" in cli(f"identify y0.csv u0.csv {QUICK}", 1).err
    printed = cli(f"identify y0.csv u0.csv u1.csv y1.csv --test y2.csv u2.csv --time t {QUICK}")
    assert re.findall(r"warning: (\S+ \S+): ", printed.err) == [
        "y0.csv, u0.csv",
        "u1.csv, y1.csv",
        "y2.csv, u2.csv",
    ]
    assert gain() == pytest.approx(2, rel=0.05)
    cli("validate run u2.csv y2.csv --out checked")
    assert fit("checked") == pytest.approx(fit("run")) and fit("run") > 85
    run = pd.read_csv(io.StringIO(cli("simulate run u2.csv y2.csv").out))
    assert run["level"].isna().sum() == 50 and run["time"].max() > 590


def test_a_mistyped_name_is_not_blamed_on_joining(cli):
    for name in "abc":
        plant().to_csv(f"{name}.csv", index=False)
    error = cli("identify a.csv b.csv c.csv --inputs valve --outputs depth", 1).err
    assert "no column 'depth'" in error and "c.csv" not in error


def test_a_long_table_serves_every_command(cli):
    rows = on_change(plant()).melt("t", var_name="tag").dropna().sort_values("t")
    rows.to_csv("long.csv", index=False)
    cli(f"identify long.csv {QUICK}")
    assert gain() == pytest.approx(2, rel=0.01)
    assert "training data too" in cli("validate run long.csv").err
    plant(1).melt("t", "valve", "tag").to_csv("plan.csv", index=False)
    run = pd.read_csv(io.StringIO(cli("simulate run plan.csv").out))
    np.testing.assert_allclose(run["level"][60:], plant(1)["level"][60:], atol=0.03)


def test_hold_is_asked_for_and_then_remembered(cli):
    frame = on_change(plant())
    frame.loc[::50, "valve"] = plant()["valve"]
    frame.to_csv("a.csv", index=False)
    assert "Pass --hold 'valve' if" in cli(f"identify a.csv {QUICK}", 1).err
    cli(f"identify a.csv {QUICK} --hold valve")
    assert gain() == pytest.approx(2, rel=0.01)
    cli("identify --config run/config.yaml --out again")
    assert "--hold valve" in cli("validate again a.csv").err
    frame[["valve"]].add_suffix("2").assign(n=1).to_csv("plan.csv", index=False)
    run = pd.read_csv(io.StringIO(cli("simulate run plan.csv --inputs valve2").out))
    assert run["level"].count() == len(frame)
    assert "separate runs" in cli("simulate run plan.csv --inputs valve2 --hold False").err


def lines(printed):
    return [" ".join(line.split()) for line in printed.out.splitlines()]


def test_inspect_describes_a_faulty_table(cli):
    frame = plant().assign(t=pd.date_range("2024-03-01", periods=600, freq="5s"), pump=3, note="ok")
    frame.loc[[20, 21], "level"] = -9999
    frame.loc[30, "level"] = 70
    frame["valve"] = frame["valve"].mask(frame.index == 8, np.inf).astype(object)
    frame.loc[9, "valve"] = "Bad"
    frame.drop(index=[100, *range(200, 210)]).to_csv("a.csv", index=False)
    assert {
        "rows 589",
        "time t",
        "time step 5 s",
        "spread steps of 5 to 55 s, standard deviation 0 s outside gaps",
        "gaps 2, the longest before row 201",
        "constant pump",
        "other columns note",
        "level 589 0 -9999 70",
        "Suspect: 'level' holds -9999, a likely mark for missing data, in 2 row(s), "
        "first in row 22.",
        "Suspect: 'level' holds a value far from the others in 1 row(s), first in row 32.",
        "Suspect: 'valve' holds the text 'Bad' in 1 row(s), first in row 11.",
        "Suspect: 'valve' holds infinity in 1 row(s), first in row 10.",
    } <= set(lines(cli("inspect a.csv")))
    assert "-9999" not in cli("inspect a.csv --missing -9999").out


@pytest.mark.parametrize("order", ["t", "tag"])
def test_inspect_lists_the_tags_of_a_long_table(cli, order):
    frame = plant().assign(valve=np.where(np.arange(600) % 5, np.nan, 7))
    frame.melt("t", var_name="tag").dropna().sort_values([order, "t"]).to_csv("a.csv", index=False)
    found = lines(cli("inspect a.csv"))
    assert {"tags 2, in the column 'tag'", "valve 120 0 7 7 5 0 0", "constant valve"} <= set(found)
    assert not any("valve" in line for line in lines(cli("inspect a.csv --channels LEVEL")))
    assert "The channels are" in cli("inspect a.csv --channels depth", 1).err


@pytest.mark.parametrize(
    ("stamps", "said"),
    [
        (np.r_[0:300, 300:3300:10], "none is evident; choose one with --dt"),
        (np.r_[0:300, 0:300], "time runs backwards at row 302"),
        (np.arange(600)[::-1], "from the newest row to the oldest"),
        (np.arange(600) // 2, "repeated stamps 300"),
    ],
)
def test_inspect_describes_stamps_that_read_would_stop_at(cli, stamps, said):
    plant().assign(t=stamps).to_csv("a.csv", index=False)
    assert said in "\n".join(lines(cli("inspect a.csv")))


def test_inspect_plots_names_as_they_are_and_replaces_nothing(cli):
    frame = plant(ticks=10).rename(columns={"valve": r"$\x$ <b>"})
    frame.to_csv("a.svg.csv", index=False)
    cli("inspect a.svg.csv --plot a.svg")
    assert Path("a.svg").read_text("utf-8").count('id="axes_') == 2
    assert "--overwrite" in cli("inspect a.svg.csv --plot a.svg", 1).err
    assert "is the input file" in cli("inspect a.svg --plot a.svg --overwrite", 1).err
    assert ".png" in cli("inspect a.svg.csv --plot a.doc", 1).err
