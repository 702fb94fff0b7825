"""Plants with disturbances: fitting them, and running the estimator."""

import ctypes
import shutil
import subprocess
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from fitting import paper_iv4
from harness import Bench, Timing, note, row
from inputs import WINDOW, Plant, array
from peers import Sippy
from running import network
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.data.plants import output_error

# Åström's plant, B / A, and the numerator and denominator of each kind of noise.
B, A = [0, 1, 0.5], [1, -1.5, 0.7]
NOISES = {"ARMAX": ([1, -1, 0.2], A), "BJ": ([1, 0.5], [1, -0.9])}
# SIPPY's methods, with the true orders. ILLS, its default for ARMAX, is iterated least squares.
PEERS = {
    "ARMAX": {
        "SIPPY, ILLS": {"ARMAX_orders": [2, 2, 2, 0]},
        "SIPPY, OPT": {"ARMAX_orders": [2, 2, 2, 0], "ARMAX_mod": "OPT"},
    },
    "BJ": {"SIPPY": {"BJ_orders": [2, 1, 1, 2, 0]}},
}
RECORDS = 5  # the error of a single one is mostly chance

LOOP = """
#include "model.h"

int follow(model_state *state, const double *u, const double *y, int n)
{
    for (int k = 0; k < n; k++)
        if (model_update(state, u + k * MODEL_N_U, y + k * MODEL_N_Y)) return -1;
    return 0;
}
"""


def _record(kind: str, samples: int, seed: int) -> tsi.IOData:
    u, e = np.random.default_rng(seed).normal(size=(2, samples))
    return tsi.IOData(u=u, y=lfilter(B, A, u) + 0.5 * lfilter(*NOISES[kind], e))


def _response_error(models: list[Any]) -> float:
    """The median NRMSE of free runs about their mean, as SIPPY is told that the level is zero."""
    u = np.r_[np.zeros(WINDOW), np.random.default_rng(RECORDS).normal(size=2000)]
    y = lfilter(B, A, u)
    runs = [array(model.simulate(u, y[:WINDOW])).ravel() for model in models]
    return float(np.median([(run - y[WINDOW:]).std() / y.std() for run in runs]))


def _timed(
    bench: Bench, fit: Any, records: list[tsi.IOData], error: Any = _response_error
) -> Timing:
    """The time for each record, and the error of all their models."""
    whole = bench.time(lambda: [fit(record) for record in records], error)
    return whole._replace(seconds=whole.seconds / len(records))


def _narx(data: tsi.IOData, noise: int) -> tsi.NARX:
    return tsi.NARX(tsi.RBFN(n_centers=0), tsi.Lags(2, 2)).fit(data, noise=noise)


def _state_space(data: tsi.IOData, noise: int) -> tsi.StateSpace:
    return tsi.StateSpace(2, 0).fit(data, noise=noise)


def box_jenkins(bench: Bench) -> None:
    """Linear ARMAX and Box-Jenkins plants beside SIPPY, both given the true orders."""
    for samples in bench.sizes(2000, 10_000):
        for kind, (numerator, _) in NOISES.items():
            records = [_record(kind, samples, seed) for seed in range(RECORDS)]
            theirs: dict[str, Timing | None] = {"SIPPY is not installed": None}
            if find_spec("sippy_unipi"):
                fits = {name: partial(Sippy, method=kind, **s) for name, s in PEERS[kind].items()}
                theirs = {name: _timed(bench, fit, records) for name, fit in fits.items()}
            for model, fit in (("NARX", _narx), ("StateSpace", _state_space)):
                ours = _timed(bench, partial(fit, noise=len(numerator) - 1), records)
                for peer, timing in theirs.items():
                    row(f"{kind}, {samples:,} samples: `{model}`", ours, peer, timing)


def refined_iv(bench: Bench) -> None:
    """Algorithm 1 and the refined form on the IV paper's plant, with one pole in its noise."""
    plant = Plant(*output_error(2000, seed=100))

    def mean_error(models: list[Any]) -> float:
        return float(np.mean([plant.error(model) for model in models]))

    for pole in bench.sizes(0.9, 0.0, -0.8, 0.99):
        records = [_coloured(pole, seed) for seed in range(20)]
        for noise in (0, 1):
            ours = _timed(bench, partial(paper_iv4, noise=noise), records, mean_error)
            row(f"Noise pole {pole}, `noise={noise}`", ours)


def _coloured(pole: float, seed: int) -> tsi.IOData:
    """The paper's record, with its noise filtered by one pole and kept at its size."""
    measured, clean = output_error(seed=seed)
    noise = lfilter([(1 - pole**2) ** 0.5], [1, -pole], array(measured.y - clean.y), 0)
    return tsi.IOData(u=clean.u, y=array(clean.y) + noise)


def estimator(bench: Bench) -> None:
    """One update of the estimator, in torch and in C."""
    data = Plant.draw(100_000).train
    models = {
        "NARX": tsi.refine(network(data), data[:3000], noise=1, epochs=5),
        "State space of order 4": tsi.StateSpace(4, 12, epochs=5).fit(data[:2000], noise=1),
    }
    for name, model in models.items():
        job, running = (
            f"{name}, {len(model.regressor.centers)} centres: `update`",
            model.estimator(),
        )
        state = running.initial_state(data[:WINDOW])
        with torch.no_grad():
            bench.compare(job, partial(running.update, state, data.u[WINDOW], data.y[WINDOW]))
        if shutil.which("gcc"):
            row(f"{job} in C", _in_c(bench, running, array(state), data[WINDOW:]))
        else:
            note("Skipped C: gcc is not installed")


def _in_c(bench: Bench, running: Any, state: np.ndarray, data: tsi.IOData) -> Timing:
    """The time for each sample of a whole record, compiled with `gcc -O2`."""
    with TemporaryDirectory() as folder:
        _, source = tsi.export.to_c(running, folder)
        loop, library = Path(folder, "loop.c"), Path(folder, "loop.so")
        loop.write_text(LOOP)
        flags = "-O2", "-shared", "-fPIC"
        subprocess.run(["gcc", *flags, source, loop, "-o", library, "-lm"], check=True)
        follow, u, y = ctypes.CDLL(str(library)).follow, array(data.u), array(data.y)
        whole = bench.time(lambda: follow(state.copy().ctypes, u.ctypes, y.ctypes, len(y)))
    if whole.result:
        raise RuntimeError("The estimator diverged.")
    return Timing(whole.seconds / len(y))


CASES = box_jenkins, refined_iv, estimator
