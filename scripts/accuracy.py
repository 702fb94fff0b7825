"""Score `identify` on the public benchmark sets, or on simulated plants, as a Markdown table."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from datasets import SETS, Benchmark
from plants import PLANTS

import torchsysid as tsi
from torchsysid.errors import DivergenceError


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
    if arguments.state_space:
        return tsi.StateSpace(*arguments.state_space, seed=seed).fit(benchmark.train)
    family = "linear" if arguments.linear else None
    return tsi.identify(benchmark.train, seed=seed, max_warmup=benchmark.window, family=family)


def row(name: str, arguments: argparse.Namespace) -> str:
    scores, times, families = [], [], []
    for seed in range(arguments.seeds):
        benchmark = SETS[name](arguments.data) if arguments.data else PLANTS[name](seed)
        benchmark = corrupted(benchmark, seed) if arguments.corrupt else benchmark
        began = time.perf_counter()
        model = fit(benchmark, seed, arguments)
        times.append(time.perf_counter() - began)
        families.append(model.info.get("family", "statespace"))
        try:
            scores.append(benchmark.score(model))
        except DivergenceError:
            scores.append([np.inf] * len(benchmark.tests))
    errors = [" / ".join(f"{e:.3g}" for e in pick(scores, axis=0)) for pick in (np.median, np.max)]
    cells = name, *errors, f"{np.median(times):.0f}", ", ".join(dict.fromkeys(families))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="which sets or plants; by default all")
    parser.add_argument("--data", type=Path, help="the public sets' folder; without it, plants")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--corrupt", action="store_true", help=corrupted.__doc__.replace("%", "%%"))
    parser.add_argument("--linear", action="store_true", help="allow linear models only")
    parser.add_argument(
        "--state-space", nargs=2, type=int, metavar=("ORDER", "CENTERS"), help="fit this instead"
    )
    arguments = parser.parse_args()
    known = SETS if arguments.data else PLANTS
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    print("| Set | Median | Worst seed | Seconds | Chosen |\n| --- | --- | --- | --- | --- |")
    for name in arguments.names or known:
        print(row(name, arguments), flush=True)


if __name__ == "__main__":
    main()
