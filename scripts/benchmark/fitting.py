"""Fitting dynamic models to recordings."""

import copy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import plain
import torch
from harness import Bench, Peer, Timing, growth, note
from inputs import Plant, array, linear_plant
from peers import Frols, JaxModel, N4sid
from torch import nn

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.kernels import Gaussian, Linear, Polynomial

LAGS, PAPER_LAGS = tsi.Lags(y=2, u=2), tsi.Lags(y=2, u=[0])


def _fit(bench: Bench, job: str, fit: Any, plant: Plant, peer: Peer | None = None) -> Timing:
    return bench.compare(f"{job}, {plant}", partial(fit, plant.train), plant.error, peer)[0]


def _network(data: tsi.IOData, **settings: Any) -> tsi.NARX:
    return tsi.NARX(tsi.RBFN(n_centers=12, **settings), LAGS).fit(data)


def _state_space(data: tsi.IOData, *sizes: int, **settings: Any) -> tsi.StateSpace:
    return tsi.StateSpace(*sizes, **settings).fit(data)


def paper_iv4(data: tsi.IOData, noise: int = 0) -> tsi.IV4LSSVM:
    """IV4-LS-SVM with its paper's settings."""
    f, g = Gaussian(3 / 2**0.5, columns=1), Gaussian(0.5 / 2**0.5, columns=2)
    model = tsi.IV4LSSVM(Linear(columns=0) + f + g, PAPER_LAGS, 500, 3500, bias=False, scale=False)
    return model.fit(data, noise=noise)


def iv4(bench: Bench) -> None:
    """IV4-LS-SVM on its paper's plant."""
    test, timings = plants.output_error(2000, seed=1)[1], []
    for samples in bench.sizes(1200, 6000, 100_000, 1_000_000, 10_000_000):
        data = plants.output_error(samples)[0].to(bench.device)
        dense = Peer("dense torch", "torch", lambda data=data: partial(plain.DenseIV4, data))
        peer = dense if samples < 10_000 else None
        timings.append(_fit(bench, "The paper's kernel", paper_iv4, Plant(data, test), peer))
    growth(timings)
    plant = Plant(plants.output_error()[0].to(bench.device), test)
    _fit(bench, "No settings", tsi.IV4LSSVM(lags=PAPER_LAGS).fit, plant)


def narx(bench: Bench) -> None:
    """One-step fits of NARX models."""
    for samples, inputs, degree in bench.sizes((300, 1, 3), (100_000, 1, 3), (10_000, 5, 2)):
        plant = Plant.draw(samples, inputs, device=bench.device)
        model = tsi.NARX(tsi.LSSVM(Polynomial(degree), 100), LAGS)
        peer = Frols.peer(plant.train, 2, degree, 15 * inputs)
        _fit(bench, f"Polynomial of degree {degree}", model.fit, plant, peer)
    _fit(bench, "SVR", tsi.NARX(tsi.SVR(), LAGS).fit, Plant.draw(3000, device=bench.device))

    timings = []
    for samples in bench.sizes(300, 100_000, 1_000_000):
        plant = Plant.draw(samples, device=bench.device)
        peer = Frols.peer(plant.train, 2, 5, 30) if samples < 1e6 else None
        fit = partial(_network, plant.train)
        timings.append(bench.race(f"RBFN, 12 centres, {plant}", fit, plant.error, peer))
    growth(timings)
    if not bench.quick:
        plant, wide = Plant.draw(10_000, 5, 5, bench.device), tsi.Lags(y=10, u=10)
        _fit(bench, "RBFN, 100 regressors", tsi.NARX(tsi.RBFN(), wide).fit, plant)


def refine(bench: Bench) -> None:
    """Training on the free-run error."""
    short, timings = Plant.draw(3000, device=bench.device), []
    network = _network(short.train)
    for samples in bench.sizes(3000, 100_000, 1_000_000):
        plant = Plant.draw(samples, device=bench.device)
        timings.append(
            _fit(bench, "RBFN, 10 epochs", partial(tsi.refine, network, epochs=10), plant)
        )
    growth(timings)
    _fit(bench, "IV4-LS-SVM", partial(tsi.refine, tsi.IV4LSSVM(lags=LAGS).fit(short.train)), short)

    noisy = Plant.draw(1000 if bench.quick else 10_000, device=bench.device, noise=0.2)
    torch.manual_seed(0)
    layers = nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)
    own = tsi.NARX(nn.Sequential(*layers).double(), LAGS).fit(noisy.train)
    adam = Peer("`FreeRun` with Adam", "lightning", lambda: partial(_on_windows, own, noisy.train))
    _fit(bench, "A tanh network of 97 parameters", partial(tsi.refine, own), noisy, adam)


def _on_windows(model: tsi.NARX, data: tsi.IOData) -> tsi.NARX:
    from lightning import Trainer

    trained = copy.deepcopy(model)
    trainer = Trainer(accelerator=data.y.device.type, devices=1, max_epochs=64, barebones=True)
    trainer.fit(tsi.FreeRun(trained), tsi.Windows(data))
    return trained


def linear(bench: Bench) -> None:
    """Linear state-space models beside jax-sysid and N4SID."""
    for samples, channels, order in bench.sizes((5000, 1, 4), (5000, 2, 10), (20_000, 3, 30)):
        plant = linear_plant(samples, order, channels, bench.device)
        fit = partial(_state_space, plant.train, order, 0)
        for peer in (JaxModel.peer(plant.train, order, 0, 1000), N4sid.peer(plant.train, order)):
            bench.compare(f"Order {order}, {plant}", fit, plant.error, peer)


def state_space(bench: Bench) -> None:
    """Nonlinear state-space models beside jax-sysid."""
    for samples, channels, order, centers in bench.sizes((5000, 1, 4, 12), (5000, 2, 8, 12)):
        plant = Plant.draw(samples, channels, channels, bench.device)
        peer = JaxModel.peer(plant.train, order, centers, 1000)
        fit = partial(_state_space, plant.train, order, centers)
        bench.race(f"Order {order}, {centers} centres, {plant}", fit, plant.error, peer)


def wiener_hammerstein(bench: Bench) -> None:
    """StateSpace(6, 12) on the public record, in mV; needs --data."""
    if bench.data is None:
        note("Skipped: pass --data")
        return
    sys.path.append(str(Path(__file__).parents[1]))
    from datasets import SETS

    problem = SETS["wiener-hammerstein"](bench.data)
    (train,), (test,), window = problem.train, problem.tests, problem.window

    def millivolts(model: Any) -> float:
        run = model.simulate(test.u, test.y[:window])
        return 1000 * float(tsi.rmse(test.y[window:], array(run))[0])

    # In this time the peer does better with many steps on a short part than few on a long one.
    peer = JaxModel.peer(train[:5000], 6, 12, 7000)
    fit = partial(tsi.StateSpace(6, 12).fit, train.to(bench.device))
    bench.compare("Order 6, 12 centres; error in mV", fit, millivolts, peer)


def identify(bench: Bench) -> None:
    """The whole search."""
    for samples, channels in bench.sizes((300, 1), (1000, 2)):
        plant = Plant.draw(samples, channels, channels, bench.device)
        _fit(bench, "`identify`", partial(tsi.identify, progress=False), plant)


CASES = iv4, narx, refine, linear, state_space, wiener_hammerstein, identify
