import csv
import io
import json
import os
import shlex
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from inspect import signature
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from scipy.signal import lfilter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchsysid as tsi
from torchsysid import identify
from torchsysid.cli import main
from torchsysid.cli.parser import READING, SEARCH
from torchsysid.cli.results import new_folder
from torchsysid.errors import SettingError
from torchsysid.kernels import Linear
from torchsysid.selection.families import family_names
from torchsysid.selection.search import Search

QUICK = "--family linear --order 1 --effort 0.05"
CHANNELS = "--inputs valve,pump --outputs level"
LOGGER = "--time t --time-unit ms --missing Bad"


def plant(samples=240, seed=0, pole=0.8):
    rng = np.random.default_rng(seed)
    valve, pump = rng.uniform(-1, 1, (2, samples))
    level = lfilter([0, 1], [1, -pole], valve - 0.5 * pump) + rng.normal(0, 0.01, samples)
    return pd.DataFrame(
        {"t": 500 * np.arange(samples), "valve": valve, "pump": pump, "level": level}
    )


def record(frame):
    return tsi.IOData(u=frame[["valve", "pump"]], y=frame["level"])


def arx(data, path="model.pt", lags=None):
    model = tsi.NARX(tsi.LSSVM(Linear(), 1e8), lags or tsi.Lags(y=1, u=1)).fit(data)
    tsi.save(model, path)
    return model


def write(frame, path="new.csv", **options):
    frame.to_csv(path, index=False, **options)
    return frame


def simulated(model, frame, warmup=50):
    data = record(frame)
    return model.simulate(data.u, data.y[:warmup] if warmup else None).detach().numpy()[:, 0]


def report_in(folder):
    return json.loads(Path(folder, "report.json").read_bytes())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Runs a command that must end with `status`, and returns what it printed."""

    def call(line, status=0):
        try:
            code = main(shlex.split(line))
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed.err
        if status:
            assert printed.err.splitlines()[-1].startswith("torchsysid: error: ")
        return printed

    return call


@pytest.fixture
def searches(monkeypatch):
    """The arguments of each search, which is broken off at once."""
    calls = []

    def note(data, **options):
        calls.append((data, options))
        raise KeyboardInterrupt

    monkeypatch.setattr(tsi, "identify", note)
    return calls


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run on a logger's file, which was named by a relative path."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("first"))
        frame = plant()
        frame.loc[20, "level"] = np.nan
        write(frame, "plant.csv", sep=";", decimal=",", na_rep="Bad")
        assert main(shlex.split(f"identify plant.csv {CHANNELS} {LOGGER} {QUICK} --out run")) == 0
    return folder / "run"


def test_the_report_is_of_the_saved_model_on_the_last_quarter(run):
    model, report, test = tsi.load(run / "model.pt"), report_in(run), plant()[180:]
    assert (model.input_names, model.output_names, model.dt) == (("valve", "pump"), ("level",), 0.5)
    errors = test["level"][report["warmup"] :] - simulated(model, test, report["warmup"])
    assert report["scores"][0]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert report["scores"][0]["rmse"] < 0.03
    assert "<svg" in (run / "report.html").read_text("utf-8")


def test_a_run_leaves_tensorboard_logs(run):
    [events] = (run / "tensorboard").rglob("events.*")
    assert EventAccumulator(str(events)).Reload().Tags()["scalars"]


def test_the_config_repeats_the_run_from_another_folder(run, cli):
    printed = cli(f"identify --config {run}/config.yaml")
    assert report_in("runs/plant") == report_in(run)
    assert "free-run" in printed.out and "report.html" in printed.out


def test_flags_overrule_a_config_whose_paths_start_at_its_folder(cli, searches):
    Path("job").mkdir()
    write(plant().rename(columns={"pump": "pump, m³/h"}), "job/plant.csv")
    Path("job/config.yaml").write_text(
        "files: plant.csv\ninputs: [1, 'pump, m³/h']\noutputs: valve\nseed: 3\neffort: 2\n"
        "feedthrough: false\ndelay: [1, 2]\ntest: absent.csv",
        "utf-8",
    )
    cli("identify --config job/config.yaml --outputs level --seed 0 --test-share 0.5", 130)
    [([train], options)] = searches
    assert (train.input_names, train.output_names) == (("valve", "pump, m³/h"), ("level",))
    assert len(train) == 120
    assert [options[key] for key in ("seed", "effort", "feedthrough", "delay")] == [
        0,
        2,
        False,
        [1, 2],
    ]


def test_no_test_sample_of_any_file_reaches_the_search(cli, searches):
    one = write(plant(200), "one.csv")
    two = write(plant(100, 1)[["level", "pump", "valve"]].rename(columns=str.upper), "two.csv")
    cli(f"identify one.csv two.csv {CHANNELS} --lags '{{y: 2, u: [0]}}' --max-warmup 9", 130)
    [(train, options)] = searches
    np.testing.assert_allclose(train[0].y[:, 0], one["level"][:150])
    np.testing.assert_allclose(train[1].u, two[["VALVE", "PUMP"]][:75])
    assert (options["lags"], options["max_warmup"]) == (tsi.Lags(y=2, u=[0]), 9)


def test_positions_and_a_test_record_in_other_columns(cli):
    write(pd.concat([plant(), plant(seed=1)], axis=1), "both.dat", sep=" ", header=False)
    cli(f"identify both.dat --inputs 1..2 --outputs 3 --test-inputs 5,6 --test-outputs -1 {QUICK}")
    report, test = report_in("runs/both"), plant(seed=1)
    errors = test["level"][50:] - simulated(tsi.load("runs/both/model.pt"), test)
    assert report["inputs"] == ["column1", "column2"]
    assert report["scores"][0]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_a_test_on_training_data_draws_a_warning(run, cli, searches):
    write(plant())
    assert "training data too" in cli(f"identify new.csv {CHANNELS} --test new.csv", 130).err
    assert "training data too" in cli(f"validate {run} {run.parent}/plant.csv").err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--inputs valve --outputs depth", "no column 'depth'"),
        ("--inputs valve", "with --outputs. The columns are"),
        (f"{CHANNELS} --test absent.csv", "no such file"),
        (f"{CHANNELS} --test short.csv", "3 samples to test on"),
        (f"{CHANNELS} --test-inputs t,pump", "give --test-outputs too"),
        (f"{CHANNELS} --test-inputs t --test-outputs level", "expected the inputs"),
        (f"{CHANNELS} --test slow.csv --time t", "sample time"),
        (f"{CHANNELS} --test new.csv --test-share 0.5", "not both"),
        (f"{CHANNELS} --test text.csv", "pass --missing 'Bad' if"),
        (f"{CHANNELS} --out new.csv/run", "Cannot write"),
        (f"{CHANNELS} --device abacus", "--device abacus cannot be used"),
        (f"{CHANNELS} --config new.csv", "not a config"),
        (f"{CHANNELS} --config typo.yaml", "unknown keys ['sead']"),
    ],
)
def test_mistakes_get_one_line_before_the_search(flags, cause, cli, searches):
    write(plant())
    write(plant(3), "short.csv")
    write(plant().assign(t=np.arange(240)), "slow.csv")
    write(plant().replace({plant()["level"][9]: "Bad"}), "text.csv")
    Path("typo.yaml").write_text("sead: 1")
    before = set(Path().rglob("*"))
    [line] = cli(f"identify new.csv {flags}", 1).err.splitlines()
    assert cause in line and not searches and set(Path().rglob("*")) == before


@pytest.mark.parametrize(
    "line", ["", "fit", "identify a --seed x", "identify a --lags 2", "export m --out d"]
)
def test_bad_usage_gets_one_line(line, cli):
    assert len(cli(line, 2).err.splitlines()) == 1


def test_an_earlier_run_is_replaced_only_when_asked(run, cli):
    Path("runs/plant").mkdir(parents=True)
    for name in ("model.pt", "notes.txt"):
        Path("runs/plant", name).write_text("mine")
    before, repeat = contents("runs"), f"identify --config {run}/config.yaml"
    assert "--overwrite" in cli(f"{repeat} --out runs/plant", 1).err
    cli(repeat)
    cli(f"{repeat} --out runs/plant --overwrite --order -1", 1)
    assert contents("runs/plant") == before and Path("runs/plant-2/model.pt").exists()
    cli(f"{repeat} --out runs/plant --overwrite")
    assert tsi.load("runs/plant/model.pt").n_u == 2
    assert Path("runs/plant/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("flags", ["", "--overwrite"])
def test_a_second_run_is_refused_at_its_start(run, cli, monkeypatch, flags):
    repeat = f"identify --config {run}/config.yaml {flags}"
    Path("link").symlink_to("runs/plant")

    def with_rivals(*arguments, **options):
        monkeypatch.setattr(tsi, "identify", None)
        assert "Another run is writing" in cli(f"{repeat} --out runs/plant", 1).err
        assert "Another run is writing" in cli(f"{repeat} --out link", 1).err
        check = f"validate {run} {run.parent}/plant.csv --out runs/plant {flags}"
        assert "Another run is writing" in cli(check, 1).err
        assert new_folder("plant") == Path("runs/plant-2")
        return identify(*arguments, **options)

    monkeypatch.setattr(tsi, "identify", with_rivals)
    cli(repeat)
    assert sorted(os.listdir("runs/plant")) == sorted(os.listdir(run))
    assert not list(Path().rglob(".*"))


WAITING = """
import sys, time, torchsysid as tsi
from torchsysid.cli import main

def wait(*arguments, **options):
    print("searching", flush=True)
    time.sleep(600)

tsi.identify = wait
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("stop", "status"), [("terminate", 143), ("kill", -9)])
def test_a_stopped_run_does_not_block_the_next(run, cli, stop, status):
    repeat = f"identify --config {run}/config.yaml --out run"
    command = [sys.executable, "-c", WAITING, *shlex.split(repeat)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        try:
            assert first.stdout.readline() == "searching\n"
            assert "Another run is writing" in cli(f"{repeat} --overwrite", 1).err
        finally:
            getattr(first, stop)()
    assert first.returncode == status
    assert Path("run").exists() == (stop == "kill")
    cli(repeat)
    assert not list(Path().rglob(".*"))


@pytest.mark.parametrize(
    "command", ["simulate {} new.csv", "validate {} new.csv", "export {} --format c"]
)
def test_sigterm_leaves_no_unfinished_file(run, cli, monkeypatch, command):
    write(plant(seed=1))
    handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    assert "terminated" in cli(f"{command.format(run)} --out results/out", 143).err
    assert os.listdir() == ["new.csv"] and signal.getsignal(signal.SIGTERM) is handler


def test_sigterm_waits_for_the_model_and_its_config(run, cli, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    cli(f"identify --config {run}/config.yaml --out run", 143)
    assert sorted(os.listdir("run")) == ["config.yaml", "model.pt", "tensorboard"]


def test_sigterm_counts_even_if_a_library_drops_it(run, cli, monkeypatch):
    def deaf(_):
        with suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(os, "fsync", deaf)
    cli(f"export {run} --format c --out out", 143)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("command", "result", "source"),
    [
        ("simulate run new.csv --out ./new.csv", "unused", "new.csv"),
        ("simulate run new.csv --out y.csv", "y.csv", "new.csv"),
        ("simulate run new.csv --out y.csv", "y.csv", "run/model.pt"),
        ("simulate run/model.pt new.csv --out old.csv", "unused", "old.csv"),
        ("validate run new.csv --out .", "report.json", "new.csv"),
        ("export run --format c --out .", "model.c", "run/model.pt"),
        (f"identify old.csv {CHANNELS} --test new.csv --out .", "model.pt", "new.csv"),
        ("identify --config run/config.yaml --out .", "report.html", "old.csv"),
    ],
)
def test_inputs_are_never_replaced(cli, link, command, result, source):
    arx(record(write(plant(), "old.csv")), "run/model.pt")
    Path("run/config.yaml").write_text("files: ../old.csv\noutputs: level")
    write(plant(seed=1))
    link(source, result)
    before = contents(".")
    assert "is the input file" in cli(f"{command} --overwrite", 1).err
    assert contents(".") == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs FIFOs")
def test_special_files_are_never_replaced(run, cli):
    model, frame = tsi.load(run / "model.pt"), write(plant(seed=1))
    names = ["y.csv", "model.pt", "report.json", "model.c", "model.onnx"]
    for name in names:
        os.mkfifo(name)
    Path("link.csv").symlink_to("y.csv")
    for command in (
        f"simulate {run} new.csv --out y.csv",
        f"simulate {run} new.csv --out link.csv",
        f"validate {run} new.csv --out .",
        f"identify new.csv {CHANNELS} --out .",
        f"export {run} --format c --out .",
    ):
        assert "never replaced" in cli(f"{command} --overwrite", 1).err
    for save in (
        lambda: tsi.save(model, "model.pt"),
        lambda: tsi.validate(model, record(frame)).save("report.json"),
        lambda: tsi.export.to_c(model, ".", overwrite=True),
        lambda: tsi.export.to_onnx(model, "model.onnx", overwrite=True),
    ):
        with pytest.raises(SettingError, match="never replaced"):
            save()
    assert all(stat.S_ISFIFO(os.stat(name).st_mode) for name in names)
    assert sorted(os.listdir()) == sorted([*names, "link.csv", "new.csv"])


def test_newest_first_is_reversed_with_one_line(cli, searches):
    write(plant()[::-1])
    line = cli(f"identify new.csv {CHANNELS}", 130).err.splitlines()[0]
    assert "reversed" in line and "--time False" in line
    np.testing.assert_allclose(searches[0][0][0].y[:, 0], plant()["level"][:180])


def test_the_check_of_the_stamps_can_be_turned_off_for_a_run(run, cli, searches, monkeypatch):
    write(plant().assign(t=np.arange(240) ** 2))
    error = cli(f"identify new.csv {CHANNELS}", 1).err
    assert "--time 't'" in error and "--time False" in error
    cli(f"identify new.csv --config {run}/config.yaml --time false", 130)
    cli(f"validate {run} new.csv --time False")

    monkeypatch.setattr(tsi, "identify", identify)
    cli(f"identify new.csv {CHANNELS} {QUICK} --time False --dt 2 --out run")
    assert "time: false" in Path("run/config.yaml").read_text()
    cli("identify --config run/config.yaml --out again")
    for command in ("validate", "simulate"):
        assert "--time False --dt 2.0" in cli(f"{command} again new.csv").err
        assert "not evenly spaced" in cli(f"{command} again new.csv --no-inherit", 1).err


def test_the_advice_for_a_date_and_a_clock_can_be_typed(cli, searches):
    stamps = pd.date_range("2024-03-01", periods=240, freq="h")
    write(plant().assign(day=stamps.date, clock=stamps.time).drop(index=50, columns="t"))
    advice = cli(f"identify new.csv {CHANNELS}", 1).err.split("Pass ")[1].split(" to ")[0]
    cli(f"identify new.csv {CHANNELS} {advice}", 130)
    assert searches[0][0][0].dt == 3600


@pytest.mark.parametrize(
    ("decimal", "flags", "marked"),
    [
        (",", "--missing -999,9", [-999.9]),
        (",", "--missing=Bad,-999,9,-1", [-999.9]),
        (",", "--missing -999.9", [-999.9]),
        (",", "--missing -999 --missing 9", [-999, 9]),
        (",", "--config marks.yaml", [-999, 9]),
        (".", "--missing -999,9", [-999, 9]),
        (".", """--missing '"-999,9"'""", [-999.9]),
    ],
)
def test_a_comma_in_a_mark_is_read_as_the_file_has_it(cli, searches, decimal, flags, marked):
    frame, values = plant(), np.array([-999.9, -999, 9])
    frame.loc[10:12, "level"] = values
    write(frame, sep="\t", decimal=decimal)
    Path("marks.yaml").write_text("missing: [-999, 9]")
    cli(f"identify new.csv {CHANNELS} {flags} --no-despike", 130)  # which finds marks by itself
    assert values[searches[0][0][0].y[10:13, 0].isnan().numpy()].tolist() == marked


def test_a_mark_with_a_decimal_comma_is_inherited_whole(cli):
    frame = plant()
    frame.loc[100, "level"] = -999.9
    write(frame, sep=";", decimal=",")
    frame.astype("float32").to_parquet("new.parquet")
    cli(f"identify new.csv {CHANNELS} {QUICK} --missing -999,9 --out run")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["missing"] == ["-999,9"]
    assert """--missing '"-999,9"'""" in cli("validate run new.parquet --out checked").err
    assert report_in("checked")["scores"][0]["rmse"] < 0.03


def test_simulate_gives_every_column_its_own_name(cli):
    names = ["time", "sample", "time_", "time lower"]
    frame = write(plant())
    y = frame["level"].to_numpy()[:, None] + np.random.default_rng(0).normal(0, 0.1, (240, 4))
    arx(tsi.IOData(u=frame[["valve", "pump"]], y=y, outputs=names, dt=0.5))
    header, *rows = csv.reader(cli("simulate model.pt new.csv --band 0.9").out.splitlines())
    assert header[:7] == ["sample_", "time__", *names, "time lower_"]
    assert len(set(header)) == len(header) == 14 and rows[3][:2] == ["3", "1.5"]


def test_ctrl_c_keeps_the_best_model_even_if_pressed_again(run, cli, monkeypatch, request):
    # A process that a shell starts in the background ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    explore, save = Search.explore, tsi.save

    def interrupted(search):
        explore(search)
        raise KeyboardInterrupt

    def impatient(*arguments):
        signal.raise_signal(signal.SIGINT)
        save(*arguments)

    monkeypatch.setattr(Search, "explore", interrupted)
    monkeypatch.setattr(tsi, "save", impatient)
    assert "interrupted" in cli(f"identify --config {run}/config.yaml --out run").err
    assert tsi.load("run/model.pt").info["stopped"] == "interrupted"
    assert report_in("run")["scores"][0]["bfr"] > 50


def test_validate_reads_a_file_as_the_training_file_was(run, cli):
    frame = plant(seed=1).drop(index=range(100, 110))
    frame.loc[70, "level"] = np.nan
    write(frame, na_rep="Bad")
    printed = cli(f"validate {run}/model.pt new.csv --out checked --warmup 5")
    assert "--time-unit ms" in printed.err and "training data too" not in printed.err
    assert (report_in("checked")["scored"], report_in("checked")["dt"]) == (230 - 2 * 5 - 1, 0.5)
    assert "--missing" in cli(f"validate {run} new.csv --no-inherit", 1).err
    assert "--overwrite" in cli(f"validate {run} new.csv --out checked/report.html", 1).err


def test_columns_match_by_name_or_else_in_the_order_given(cli):
    model, new = arx(record(plant())), plant(seed=1)
    write(new.join(plant(seed=2).add_suffix("2")).rename(columns=str.title))
    for flags, frame in [
        ("--inputs pump,valve", new),
        ("--inputs valve2,pump2 --outputs level2", plant(seed=2)),
    ]:
        cli(f"validate model.pt new.csv {flags} --out report.json --overwrite")
        expected = tsi.validate(model, record(frame)).scores[0].rmse
        assert report_in(".")["scores"][0]["rmse"] == pytest.approx(expected)
    assert "--outputs too" in cli("validate model.pt new.csv --inputs valve2,pump2", 1).err
    run = pd.read_csv(io.StringIO(cli("simulate model.pt new.csv --inputs valve2,pump2").out))
    np.testing.assert_allclose(run["level"], simulated(model, plant(seed=2), 0))


def test_simulate_starts_from_measurements_and_restarts_after_a_gap(run, cli):
    model, frame = tsi.load(run / "model.pt"), plant(seed=1)
    write(frame.drop(index=range(97, 101)))
    assert "2 separate runs" in cli(f"simulate {run} new.csv --warmup 5 --band 0.9 --out y.csv").err
    y = pd.read_csv("y.csv")
    assert list(y) == ["sample", "time", "level", "level lower", "level upper"]
    assert list(np.flatnonzero(y["level"].isna())) == [*range(5), *range(97, 106)]
    np.testing.assert_allclose(y["time"], frame["t"] / 1000)
    np.testing.assert_allclose(y["level"][106:], simulated(model, frame[101:], 5))
    assert frame["level"].between(y["level lower"], y["level upper"]).mean() > 0.7
    assert "--overwrite" in cli(f"simulate {run} new.csv --out y.csv", 1).err


@pytest.mark.parametrize("measured", [None, 0, 7])
def test_simulate_takes_inputs_alone_or_after_some_history(measured, run, cli):
    frame = plant(seed=1)
    plan = frame[["pump", "valve"]]
    write(plan if measured is None else plan.assign(level=frame["level"][:measured]))
    y = pd.read_csv(io.StringIO(cli(f"simulate {run} new.csv").out))["level"]
    np.testing.assert_allclose(y.dropna(), simulated(tsi.load(run / "model.pt"), frame, measured))


def test_simulate_warns_of_inputs_unlike_the_training_data(run, cli):
    write(pd.DataFrame({"valve": [0, np.nan, 0, 3, 3], "pump": 0}))
    assert "training data in 2 of 5 samples" in cli(f"simulate {run} new.csv").err


def test_an_integrator_asks_for_measured_outputs(cli):
    frame = plant(pole=1)
    arx(record(frame.assign(level=lfilter([0, 1], [1, -1], frame["valve"] + 0.1))))
    write(frame[["valve", "pump"]])
    assert "first measured outputs" in cli("simulate model.pt new.csv", 1).err


def test_a_model_without_inputs_forecasts(cli):
    k = np.arange(105)
    wave = np.sin(0.3 * k)
    arx(tsi.IOData(y=write(pd.DataFrame({"wave": wave[:100]}))), lags=tsi.Lags(y=2))
    assert "--steps" in cli("simulate model.pt new.csv", 1).err
    forecast = pd.read_csv(io.StringIO(cli("simulate model.pt new.csv --steps 5").out))
    np.testing.assert_allclose(forecast, np.c_[k, wave][100:], atol=1e-4)


def test_names_stay_text_in_a_spreadsheet(cli):
    names = ["=1+1", "@SUM(A1)", "-x", "a;=2", "Füllstand"]
    frame = write(plant())
    y = frame["level"].to_numpy()[:, None] + np.random.default_rng(0).normal(0, 0.1, (240, 5))
    arx(tsi.IOData(u=frame[["valve", "pump"]], y=y, outputs=names))
    cli("simulate model.pt new.csv --out y.csv")
    header = next(csv.reader(Path("y.csv").read_text("utf-8").splitlines()))
    assert header == ["\ufeffsample", "'=1+1", "'@SUM(A1)", "'-x", "a;'=2", "Füllstand"]


def test_the_readers_warnings_are_single_lines(cli):
    arx(record(plant()))
    lines = plant().to_csv(index=False).splitlines()
    Path("new.csv").write_text("\n".join([*lines[:99], ",,,", *lines[99:]]))
    [line] = cli("validate model.pt new.csv").err.splitlines()
    assert line.startswith("torchsysid: warning: ") and "--empty-rows 'skip'" in line


def test_info(run, cli):
    candidates = tsi.load(run / "model.pt").info["candidates"]
    facts, title, table = cli(f"info {run} --all").out.split("\n\n")
    assert "valve, pump" in facts and "--missing Bad" in facts and str(len(candidates)) in title
    for line, candidate in zip(table.splitlines()[1:], candidates, strict=True):
        assert candidate["structure"] in line
    assert "not a torchsysid model" in cli(f"info {run}/report.json", 1).err
    assert "no model file at absent.pt" in cli("info absent.pt", 1).err


def test_export_writes_what_the_library_does(run, cli):
    model = tsi.load(run / "model.pt")
    tsi.export.to_c(model, "expected", "tank", "float32")
    tsi.export.to_onnx(model, "expected/model.onnx")
    cli(f"export {run} --format c --out out --name tank --dtype float32")
    cli(f"export {run} --format onnx --out out")
    got, expected = ({p.name: v for p, v in contents(d).items()} for d in ("out", "expected"))
    assert got == expected
    assert "pass --overwrite." in cli(f"export {run} --format onnx --out out", 1).err
    assert "--name" in cli(f"export {run} --format onnx --out out --name ../up", 1).err


def test_demo(cli):
    lines = cli("demo --effort 0.05").out.splitlines()
    fits = {ln.split("  ")[1]: float(ln.split()[-1][:-1]) for ln in lines if ln.endswith("%")}
    assert fits["LS-SVM"] < fits["IV4-LS-SVM"] and min(fits["IV4-LS-SVM"], fits["RBFN"]) > 85
    assert Path(lines[-1].split()[-1]).read_text("utf-8").rstrip().endswith("</html>")
    for folder in (Path("runs/demo/iv"), Path("runs/demo/rbfn")):
        assert (folder / "simulation.png").exists() and list(folder.rglob("events.*"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_simulate_on_cuda(run, cli):
    write(plant(seed=1))
    tables = [cli(f"simulate {run} new.csv --device {device}").out for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*(pd.read_csv(io.StringIO(table)) for table in tables))


def test_every_option_of_the_library_has_a_flag():
    assert signature(tsi.read).parameters.keys() - READING.keys() == {"path", "inputs", "outputs"}
    others = {"data", "progress", "log_dir", "device"}
    assert signature(tsi.identify).parameters.keys() - SEARCH.keys() == others
    assert SEARCH["family"]["help"].endswith(", ".join(family_names()))


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "torchsysid", "identify", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "--inputs" in done.stdout and "argparse" in loaded and not loaded & {"torch", "numpy"}


def test_no_despike_is_passed_on_and_remembered(tanh_plant, tmp_path, capsys):
    data = tanh_plant()
    data.y[[100, 270]] += 9
    path, run = tmp_path / "spiky.csv", tmp_path / "run"
    np.savetxt(path, np.c_[data.u, data.y], delimiter=",", header="u,y", comments="")
    search = ["--family", "linear", "--effort", "0.1", "--no-despike", "--out", str(run)]
    assert main(["identify", str(path), "--inputs", "u", "--outputs", "y", *search]) == 0
    assert main(["identify", "--config", str(run / "config.yaml"), "--out", f"{run}2"]) == 0
    assert tsi.load(f"{run}2/model.pt").info["spikes"] == 0
    assert main(["validate", str(run), str(path)]) == 0
    assert "sensor spike" not in capsys.readouterr().out
    assert main(["validate", str(run), str(path), "--despike"]) == 0
    assert "2 likely sensor spikes" in capsys.readouterr().out


def test_compare_scores_saved_models_on_one_file(cli):
    models = {"a.pt": arx(record(plant()), "a.pt"), "b.pt": arx(record(plant(pole=0.6)), "b.pt")}
    expected = tsi.compare(models, record(write(plant(seed=1))))
    cli("compare a.pt b.pt new.csv --out both")
    saved = json.loads(Path("both", "comparison.json").read_bytes())
    assert [row["model"] for row in saved["rows"]] == ["a.pt", "b.pt"]
    assert [row["rmse"] for row in saved["rows"]] == pytest.approx([r.rmse for r in expected.rows])
    assert "<svg" in Path("both", "comparison.html").read_text(encoding="utf-8")

    cli("compare a.pt b.pt --test new.csv new.csv --out twice.json")
    assert json.loads(Path("twice.json").read_bytes())["scored"] == 2 * expected.scored
    cli("compare a.pt b.pt new.csv --out both", status=1)
    cli("compare a.pt a.pt new.csv", status=1)
    cli("compare a.pt new.csv", status=2)
