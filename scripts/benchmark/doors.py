"""Files, exports, and everything that starts a new process."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import Bench, Peer, note, row
from inputs import Plant
from running import network

import torchsysid as tsi

PYTHON = sys.executable
TRAIN = Path(__file__).resolve().parents[1] / "train.py"


@contextmanager
def _folder(*lengths: int) -> Iterator[tuple[Path, tsi.NARX]]:
    """A temporary folder with `model.pt`, and a CSV file of each length; also the model."""
    data = Plant.draw(max([3000, *lengths])).train
    table, model = np.c_[data.u, data.y], network(data)
    with TemporaryDirectory() as name:
        for length in lengths:
            path = Path(name, f"{length}.csv")
            np.savetxt(path, table[:length], "%.8g", ",", header="u,y", comments="")
        tsi.save(model, Path(name, "model.pt"))
        yield Path(name), model


def _uneven_log(folder: Path, length: int) -> Path:
    """A CSV file whose samples jitter by 30% of a step, and of which a tenth are dropped."""
    from pyarrow import csv, table

    rng = np.random.default_rng(0)
    t = rng.geometric(0.9, length).cumsum() + rng.uniform(-0.3, 0.3, length)
    columns = {"t": t / 100, "u": np.sin(t / 10), "y": np.cos(t / 10)}
    path = folder / "uneven.csv"
    csv.write_csv(table({name: values.round(5) for name, values in columns.items()}), path)
    return path


def files(bench: Bench) -> None:
    """Reading, saving, loading and exporting."""
    import pandas

    lengths = bench.sizes(300, 1_000_000)
    with _folder(*lengths) as (folder, model):
        for length in lengths:
            path = folder / f"{length}.csv"
            peer = Peer("`pandas.read_csv`", "pandas", lambda p=path: partial(pandas.read_csv, p))
            bench.compare(f"`read`, {length:,} rows", partial(tsi.read, path, "u", "y"), peer=peer)
        for length in bench.sizes(10_000, 1_000_000, 10_000_000):
            path = _uneven_log(folder, length)
            peer = Peer("`pandas.read_csv`", "pandas", lambda p=path: partial(pandas.read_csv, p))
            read = partial(tsi.read, path, "u", "y", "t")
            with warnings.catch_warnings(action="ignore"):  # the note on resampling
                bench.compare(f"`read` and resample, {length:,} uneven rows", read, peer=peer)
        bench.compare("`save`", partial(tsi.save, model, folder / "model.pt"))
        bench.compare("`load`", partial(tsi.load, folder / "model.pt"))
        bench.compare("`to_c`", partial(tsi.export.to_c, model, folder, overwrite=True))
        if find_spec("onnx") and find_spec("onnxruntime"):
            export = partial(tsi.export.to_onnx, model, folder / "model.onnx", overwrite=True)
            bench.compare("`to_onnx`", export)
        else:
            note("Skipped `to_onnx`: onnx is not installed")


def start_up(bench: Bench) -> None:
    """Import and first calls, each in a new process."""
    start = "import torch, torchsysid as tsi; u = torch.rand(1000, dtype=torch.float64); "
    simulate = start + "tsi.load('model.pt').simulate(u, u[:2])"
    fit = start + "tsi.NARX(tsi.{}, tsi.Lags(2, 2)).fit(tsi.IOData(u=u, y=u.roll(1).tanh()))"
    with _folder() as (folder, _):
        python = partial(bench.process, PYTHON, "-c", folder=folder)
        row("`import torchsysid`", python("import torchsysid"))
        row("`import torch`", bare := python("import torch"))
        row("Load and simulate", loaded := python(simulate))
        note(f"{loaded.seconds - bare.seconds:.2f} s more than `import torch`")
        cold = "import os, tempfile; os.environ['NUMBA_CACHE_DIR'] = tempfile.mkdtemp(dir='.'); "
        row("The same, with nothing compiled yet", python(cold + simulate))
        row("Fit an LS-SVM", python(fit.format("LSSVM(tsi.kernels.Gaussian(2), 100)")))
        row("Fit an RBFN for 10 epochs", python(fit.format("RBFN(epochs=10)")))


def command_line(bench: Bench) -> None:
    """The torchsysid command and the Lightning script, as whole processes."""
    length = 3000 if bench.quick else 100_000
    device, out = f"--device={bench.device}", "--overwrite --out"
    commands = {
        "`--help`": "--help",
        "`identify`, 300 rows": f"identify 300.csv --inputs u --outputs y {device} {out} run",
        f"`simulate`, {length:,} rows": f"simulate model.pt {length}.csv {device} {out} run.csv",
        f"`validate`, {length:,} rows": f"validate model.pt {length}.csv {device} {out} report",
        "`export` to C": f"export model.pt --format c {out} c",
    }
    with _folder(300, length) as (folder, _):
        for job, words in commands.items():
            row(job, bench.process(PYTHON, "-m", "torchsysid", *words.split(), folder=folder))
        model = '--model={"lags": {"y": 2, "u": 2}, "rbfn": {"n_centers": 12}}'
        columns = "--data.inputs=[u]", "--data.outputs=[y]"
        script = PYTHON, TRAIN, model, *columns, f"--trainer.accelerator={bench.device.type}"
        for rows, refine in bench.sizes((300, False), (length, False), (length, True)):
            words = (
                f"--data.path={rows}.csv",
                f"--refine={str(refine).lower()}",
                "--trainer.devices=1",
            )
            job = f"`scripts/train.py`{' with `--refine`' * refine}, {rows:,} rows"
            row(job, bench.process(*script, *words, folder=folder))


CASES = files, start_up, command_line
