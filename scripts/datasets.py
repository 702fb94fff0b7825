"""The public benchmark sets, from a folder laid out as docs/accuracy.md describes."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.io import loadmat

import torchsysid as tsi
from torchsysid.data import plants


class Benchmark(NamedTuple):
    """Training and test records. `unit` scales the RMSE; without one, the score is the NRMSE."""

    train: list
    tests: list
    window: int
    unit: float | None
    measured: list | None = None  # the tests with their noise, if they are noise-free
    each_output: bool = False  # whether a test has a score for each output, or their mean

    @torch.no_grad()
    def score(self, model) -> list[float]:
        """The free-run error on each test record, after its first `window` samples."""
        scores = []
        for test in self.tests:
            pair = test.y[self.window :], model.simulate(test.u, test.y[: self.window])
            error = tsi.nrmse(*pair) if self.unit is None else self.unit * tsi.rmse(*pair)
            scores += error.tolist() if self.each_output else [float(error.mean())]
        return scores


def _pair(path: Path, u: str, y: str):
    return tsi.read(path, inputs=[u], outputs=[y]).rename(["u"], ["y"])


def silverbox(folder: Path) -> Benchmark:
    data = _pair(folder / "silverbox/SNLS80mV.csv", "V1", "V2")
    tests = [data[105712:127400], data[100:40575], data[100:32100]]
    return Benchmark([data[40650:105712]], tests, 50, 1000)


def wiener_hammerstein(folder: Path) -> Benchmark:
    path = folder / "wiener_hammerstein/WienerHammerBenchmark.csv"
    data = _pair(path, "uBenchMark", "yBenchMark")
    return Benchmark([data[5200:105200]], [data[105200:184000]], 50, 1000)


def tanks(folder: Path) -> Benchmark:
    path = folder / "cascaded_tanks/dataBenchmark.csv"
    return Benchmark([_pair(path, "uEst", "yEst")], [_pair(path, "uVal", "yVal")], 50, 1)


def emps(folder: Path) -> Benchmark:
    train, test = (_pair(folder / f"emps/DATA_EMPS{n}.mat", "vir", "qm") for n in ("", "_PULSES"))
    return Benchmark([train], [test], 20, 1000)


def ced(folder: Path) -> Benchmark:
    runs = [_pair(folder / "ced/DATAUNIF.csv", f"u{i}", f"z{i}") for i in (11, 12)]
    return Benchmark([run[:400] for run in runs], [run[400:] for run in runs], 10, 1)


def f16(folder: Path) -> Benchmark:
    """Each output at level 6 is scored by itself."""

    def level(name: str):
        table = loadmat(folder / f"f16/F16Data_FullMSine_Level{name}.mat")
        return tsi.IOData(u=table["Force"].T, y=table["Acceleration"].T, dt=1 / 400)

    return Benchmark([*map(level, "1357")], [level("6_Validation")], 50, 1, each_output=True)


def _daisy(name: str, inputs: int) -> Callable[[Path], Benchmark]:
    def load(folder: Path) -> Benchmark:
        table = np.loadtxt(folder / f"daisy/{name}.dat")
        data = tsi.IOData(u=table[:, 1 : 1 + inputs], y=table[:, 1 + inputs :])
        split = int(0.7 * len(data))
        return Benchmark([data[:split]], [data[split:]], 50, None)

    return load


SETS = {
    "silverbox": silverbox,
    "wiener-hammerstein": wiener_hammerstein,
    "tanks": tanks,
    "emps": emps,
    "ced": ced,
    "f16": f16,
    "steam": _daisy("steamgen", 4),
    "exchanger": _daisy("exchanger", 1),
    "furnace": _daisy("glassfurnace", 3),
}


def output_error(seed: int) -> Benchmark:
    """The IV paper's plant, scored against its noise-free output."""
    measured, test = plants.output_error(seed=10_000 + seed)
    return Benchmark([plants.output_error(seed=seed)[0]], [test], 50, None, [measured])


SIMULATED = {"output-error": output_error}
