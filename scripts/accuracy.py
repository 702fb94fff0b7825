"""Score models on the public benchmark sets, or on the IV paper's plant, as a Markdown table."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from datasets import SETS, SIMULATED, Benchmark

import torchsysid as tsi
from torchsysid.errors import DivergenceError
from torchsysid.kernels import Polynomial

MODELS = ("identify", "linear", "statespace", "lssvm", "iv4")


def corrupted(benchmark: Benchmark, seed: int) -> Benchmark:
    """With 5% of the training outputs replaced by spikes, and another 5% missing."""
    rng, records = np.random.default_rng(seed), []
    for record in benchmark.train:
        y = record.y.numpy().copy()
        draw, spikes = rng.random(y.shape), rng.uniform(-10, 10, y.shape) * y.std(0) + y.mean(0)
        y = np.where(draw < 0.05, spikes, np.where(draw < 0.1, np.nan, y))
        records.append(tsi.IOData(u=record.u, y=y).rename(record.input_names, record.output_names))
    return benchmark._replace(train=records)


def fit(benchmark: Benchmark, seed: int, arguments: argparse.Namespace) -> torch.nn.Module:
    train, name, order = benchmark.train, arguments.model, arguments.order
    if name == "statespace":
        return tsi.StateSpace(order, 12, seed=seed).fit(train)
    lags = tsi.Lags(y=order, u=range(order + 1))
    if name == "lssvm":
        return tsi.NARX(tsi.LSSVM(Polynomial(3)), lags).fit(train)
    if name == "iv4":
        return tsi.IV4LSSVM(Polynomial(3), lags).fit(train)
    family = "linear" if name == "linear" else None
    return tsi.identify(train, seed=seed, max_warmup=benchmark.window, family=family)


def coverage(benchmark: Benchmark, model: torch.nn.Module) -> list[float]:
    """The percentage of each test record inside the 90% band."""
    shares, n = [], benchmark.window
    for test in benchmark.measured or benchmark.tests:
        _, lower, upper = tsi.validation.bands(model, test.u, test.y[:n], 0.9)
        shares.append(100 * float(((lower <= test.y[n:]) & (test.y[n:] <= upper)).double().mean()))
    return shares


def row(name: str, arguments: argparse.Namespace) -> str:
    scores, inside, times, families = [], [], [], []
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        benchmark = SETS[name](arguments.data) if arguments.data else SIMULATED[name](seed)
        benchmark = corrupted(benchmark, seed) if arguments.corrupt else benchmark
        began = time.perf_counter()
        model = fit(benchmark, seed, arguments)
        times.append(time.perf_counter() - began)
        families.append(model.info.get("family", arguments.model))
        try:
            scores.append(benchmark.score(model))
            inside += [coverage(benchmark, model)] if arguments.bands else []
        except DivergenceError:
            each = benchmark.tests[0].n_y if benchmark.each_output else 1
            scores.append([np.inf] * each * len(benchmark.tests))
    cells = [" / ".join(f"{e:.3g}" for e in pick(scores, axis=0)) for pick in (np.median, np.max)]
    cells += f"{np.median(times):.0f}", ", ".join(dict.fromkeys(families))
    cells += [" / ".join(f"{share:.0f}%" for share in np.median(inside, 0))] if inside else []
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="which sets or plants; by default all")
    parser.add_argument("--data", type=Path, help="the public sets' folder; without it, simulate")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--model", choices=MODELS, default="identify")
    parser.add_argument("--order", type=int, default=4, help="of a model other than identify's")
    parser.add_argument("--corrupt", action="store_true", help="add spikes and gaps")
    parser.add_argument("--bands", action="store_true", help="add the 90%% band's coverage")
    arguments = parser.parse_args()
    known = SETS if arguments.data else SIMULATED
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    titles = ["Set", "Median", "Worst seed", "Seconds", "Chosen", *["In band"] * arguments.bands]
    print(f"| {' | '.join(titles)} |\n{'| --- ' * len(titles)}|")
    for name in arguments.names or known:
        print(row(name, arguments), flush=True)


if __name__ == "__main__":
    main()
