"""`torchsysid demo`: the two papers' plants, by each paper's method and by `identify`."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

import torchsysid as tsi
from torchsysid.cli.identify import LOGS, RESULTS, identify_files
from torchsysid.cli.parser import parse
from torchsysid.cli.results import REPORTS, new_folder, reserved, write_csv
from torchsysid.cli.sources import open_model
from torchsysid.data import plants
from torchsysid.data.record import IOData
from torchsysid.kernels import Gaussian, Linear
from torchsysid.models.base import DynamicModel
from torchsysid.support.files import replacing
from torchsysid.validation import plots
from torchsysid.validation.report import Report
from torchsysid.validation.text import aligned

SAMPLES, WARMUP = 1200, 50
TRAIN, TEST, PICTURE = "train.csv", "test.csv", "simulation.png"


class Example(NamedTuple):
    """A plant, as measured and without noise for each seed, and its paper's models."""

    title: str
    record: Callable[[int], tuple[IOData, IOData]]
    methods: Callable[[IOData, Path], dict[str, DynamicModel]]


def _coupled(seed: int) -> tuple[IOData, IOData]:
    u = np.random.default_rng([seed, 1]).uniform(-1, 1, (SAMPLES, 2))
    return plants.coupled(u, noise=0.1, seed=seed), plants.coupled(u)


def _network(train: IOData, logs: Path) -> dict[str, DynamicModel]:
    model = tsi.NARX(tsi.RBFN(n_centers=15), tsi.Lags(y=1, u=1))
    return {"RBFN": model.fit(train, log_dir=logs / "rbfn")}


def _kernel_models(train: IOData, logs: Path) -> dict[str, DynamicModel]:
    f, g = Gaussian(3 / 2**0.5, columns=[1]), Gaussian(0.5 / 2**0.5, columns=[2])
    kernel, lags = Linear(columns=[0]) + f + g, tsi.Lags(y=2, u=[0])
    ls = tsi.NARX(tsi.LSSVM(kernel, 3500, bias=False), lags, scale=False).fit(train)
    iv = tsi.IV4LSSVM(kernel, lags, 500, 3500, bias=False, scale=False).fit(train)
    refined = tsi.refine(iv, train, log_dir=logs / "refine")
    return {"LS-SVM": ls, "IV4-LS-SVM": iv, "IV4-LS-SVM, refined": refined}


EXAMPLES = {
    "iv": Example(
        "The IV paper's plant, at a signal-to-noise ratio of 7 dB",
        lambda seed: plants.output_error(SAMPLES, seed=seed),
        _kernel_models,
    ),
    "rbfn": Example("The RBFN paper's plant, under random inputs and noise", _coupled, _network),
}


def run(arguments: Namespace) -> None:
    """Leave a folder for each plant, like that of `identify`, with its data and a picture."""
    out = arguments.out or new_folder("demo")
    names = (*RESULTS, TRAIN, TEST, PICTURE)
    with reserved(
        [out / plant / name for plant in EXAMPLES for name in names], arguments.overwrite
    ):
        for plant, example in EXAMPLES.items():
            _show(example, out / plant, arguments)
    print(f"Training curves: tensorboard --logdir {out}")
    for label, name in (("Picture", PICTURE), ("Report", REPORTS[0])):
        for plant in EXAMPLES:
            print(f"{label + ':':16} {out / plant / name}")


def _show(example: Example, folder: Path, arguments: Namespace) -> None:
    print(example.title, flush=True)
    (train, _), (test, truth) = example.record(0), example.record(1)
    for name, data in ((TRAIN, train), (TEST, test)):
        columns = zip(data.input_names + data.output_names, [*data.u.T, *data.y.T], strict=True)
        write_csv(folder / name, list(columns))
    files = {"files": [folder / TRAIN], "test": [folder / TEST], "out": folder}
    channels = {"inputs": list(train.input_names), "outputs": list(train.output_names)}
    report = identify_files(
        Namespace(**vars(parse(["identify"])) | vars(arguments) | files | channels)
    )
    _draw(report, folder / PICTURE)

    models = example.methods(train, folder / LOGS) | {"identify, told nothing": open_model(folder)}
    rows = [["Free-run fit to the noise-free test output", *train.output_names]]
    for name, model in models.items():
        with torch.no_grad():
            fit = tsi.bfr(truth.y[WARMUP:], model.simulate(test.u, test.y[:WARMUP]))
        rows.append([f"  {name}", *(f"{value:.1f}%" for value in fit.tolist())])
    print(f"\n{aligned(rows, left=1)}\n\nidentify chose {report.model}.")
    print(f"{report.findings[0].text}\n", flush=True)


def _draw(report: Report, path: Path) -> None:
    figure = Figure((8, 0.9 + 1.3 * len(report.outputs)), layout="constrained")
    for output, ax in enumerate(figure.subplots(len(report.outputs), squeeze=False)[:, 0]):
        plots.simulation(ax, report, output, slice(WARMUP, WARMUP + 60))
    plots.legend(figure.axes, figure, loc="outside upper center", ncols=4, frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=90)
