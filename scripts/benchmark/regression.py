"""The solvers and regressors, on rows."""

import statistics
from functools import partial
from typing import Any

import peers
import plain
import torch
from harness import Bench, Peer, growth, note, row
from inputs import Surface

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.kernels import Additive, Gaussian, Polynomial


def _fit(bench: Bench, job: str, model: Any, problem: Surface, peer: Peer | None = None) -> Any:
    X, y = (torch.tensor(values, device=bench.device) for values in problem[:2])
    shape = f"{len(X):,} × {X.shape[1]}"
    return bench.compare(f"{job}, {shape}", partial(model.fit, X, y), problem.error, peer)


def lssvm(bench: Bench) -> None:
    """The exact LS-SVM solvers, as the default choice picks them."""
    apart = []
    gaussians = (300, 6, 2), (2000, 2, 1), (2000, 100, 10), (10_000, 6, 1.5), (10_000, 6, 2.5)
    for rows, features, width in bench.sizes(*gaussians):
        problem, model = Surface.draw(rows, features), tsi.LSSVM(Gaussian(width), 100, bias=False)
        peer = peers.kernel_ridge(problem, 100, kernel="rbf", gamma=0.5 / width**2)
        if theirs := _fit(bench, f"Gaussian of width {width}", model, problem, peer)[1]:
            apart.append(problem.distance(model, theirs.result) / problem.y.std())
    if apart:
        note(f"Predictions within {max(apart):.1g} of the output's scale")
    problem = Surface.draw(1000 if bench.quick else 5000, 7)
    peer = peers.kernel_ridge(problem, 100, kernel="poly", gamma=1)
    _fit(bench, "Cubic", tsi.LSSVM(Polynomial(3), 100, bias=False), problem, peer)


def low_rank(bench: Bench) -> None:
    """Exact low-rank and fixed-size LS-SVM on many rows."""
    sizes, additive = bench.sizes(100_000, 1_000_000), tsi.LSSVM(Additive(1.0), 100)
    growth([_fit(bench, "Additive, exact", additive, Surface.draw(n, 4))[0] for n in sizes])

    timings, model = [], tsi.LSSVM(Gaussian(3.0), 100, max_rank=1000)
    for rows in sizes:
        problem = Surface.draw(rows, 10)
        peer = peers.nystroem(problem, 100, 3.0, 1000) if rows < 1e6 else None  # it needs 16 GB
        timings.append(_fit(bench, "1,000 centres", model, problem, peer)[0])
    growth(timings)
    A, B = torch.rand(2, 2000, 2000, dtype=torch.float64, device=bench.device)
    products = [lambda: A @ B] + [lambda: A.numpy() @ B.numpy()] * A.is_cpu
    peak = 2 * len(A) ** 3 / min(bench.time(product).seconds for product in products) / 1e9
    rate = sizes[-1] * 1000**2 / timings[-1].seconds / 1e9  # one triangle of the Gram matrix
    note(f"{rate:.0f} GFLOP/s: {rate / peak:.0%} of the best matrix product's {peak:.0f}")

    if bench.device.type == "cuda" and not bench.quick:
        model = tsi.LSSVM(Gaussian(3.0), 100, max_rank=2000)
        _fit(bench, "2,000 centres", model, Surface.draw(10_000_000, 10))


def self_tuned(bench: Bench) -> None:
    """LSSVM() with no settings."""
    for rows, features in bench.sizes((300, 3), (1500, 8), (100_000, 20)):
        problem = Surface.draw(rows, features)
        peer = peers.gaussian_process(problem) if rows < 1e4 else None
        _fit(bench, "`LSSVM()`", tsi.LSSVM(), problem, peer)


def svr(bench: Bench) -> None:
    """The SVR beside libsvm, at the same tolerance."""
    ratios, apart = [], 0.0
    large = [(rows, C) for rows in (5000, 20_000) for C in (1, 10, 100)]
    for rows, C in bench.sizes((300, 10), *large):
        problem, settings = Surface.draw(rows, 4), {"C": C, "epsilon": 0.15, "tol": 1e-3}
        model, peer = tsi.SVR(Gaussian(1.5), **settings), peers.libsvm(problem, 1.5, **settings)
        ours, theirs = _fit(bench, f"C = {C}", model, problem, peer)
        if theirs and rows >= 5000:
            ratios.append(theirs.seconds / ours.seconds)
            apart = max(apart, problem.distance(model, theirs.result))
    if ratios:
        mean = statistics.geometric_mean(ratios)
        note(f"From 5,000 rows: geometric mean {mean:.1f}×, predictions within {apart:.1g}")


def _network(X: torch.Tensor, Y: torch.Tensor, **settings: Any) -> tsi.RBFN:
    return tsi.RBFN(**settings).fit(X, Y)


def rbfn(bench: Bench) -> None:
    """The RBFN's default fit."""
    for rows, features in bench.sizes((300, 3), (10_000, 10), (10_000, 100)):
        problem = Surface.draw(rows, features)
        fit = partial(_network, *(torch.tensor(v, device=bench.device) for v in problem[:2]))
        bench.race(
            f"`RBFN()`, {rows:,} × {features}", fit, problem.error, peers.perceptron(problem)
        )


def paper_example(bench: Bench) -> None:
    """The time to an RMSE of 0.02 on the RBFN paper's example."""
    data = plants.coupled().to(bench.device)
    X, Y = torch.cat([data.y, data.u], 1)[:-1], data.y[1:]
    start = {"C": 1, "epsilon": 0.2, "width": 1.25}

    def rmse(outputs: torch.Tensor) -> float:
        return float(tsi.rmse(Y, outputs.detach()).max())

    def descend(lr: float) -> torch.Tensor:
        return plain.adam(tsi.RBFN.from_svr(X, Y, **start), X, Y, lr, 0.02)

    def train(settings: dict[str, Any], epochs: int) -> torch.Tensor:
        return _network(X, Y, n_centers=15, epochs=epochs, **settings)(X)

    runs = {lr: bench.time(partial(descend, lr), rmse) for lr in bench.sizes(0.03, 0.01, 0.1)}
    lr = min(runs, key=lambda lr: (runs[lr].error > 0.02, runs[lr].seconds))
    bare = start | {"skip": False, "projection": False, "scale": False}
    for name, settings in (("the paper's network", bare), ("defaults", {})):
        epochs = next((n for n in range(100) if rmse(train(settings, n)) <= 0.02), 100)
        ours = bench.time(partial(train, settings, epochs), rmse)
        row(f"To RMSE 0.02, {name} ({epochs} epochs)", ours, f"Adam, rate {lr}", runs[lr])


CASES = lssvm, low_rank, self_tuned, svr, rbfn, paper_example
