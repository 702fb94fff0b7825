"""How much of each benchmark's test data lies inside the free-run band.

python scripts/band_coverage.py DATA_FOLDER [SET ...]
"""

import argparse
from pathlib import Path

from datasets import SETS

import torchsysid as tsi


def measure(model, test, window: int, level: float) -> str:
    """The share inside the band, and its median width, as two cells of a table."""
    try:
        _, lower, upper = tsi.validation.bands(model, test.u, test.y[:window], level)
    except tsi.SysIdError as error:
        return f"{error} | "
    y = test.y[window:]
    inside = ((lower <= y) & (y <= upper)).double().mean()
    width = ((upper - lower).median(0).values / y.std(0)).mean()
    return f"{inside:.1%} | {width:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the benchmark data")
    parser.add_argument("sets", nargs="*", help=f"any of {', '.join(SETS)}; by default all")
    parser.add_argument("--level", type=float, default=0.9, help="of the band")
    options = parser.parse_args()
    if unknown := set(options.sets) - set(SETS):
        parser.error(f"unknown sets: {', '.join(sorted(unknown))}")

    print(
        f"| Set | Test record | Inside the {options.level:.0%} band | Median width / output std |"
    )
    print("| --- | --- | --- | --- |")
    for name in options.sets or SETS:
        benchmark = SETS[name](options.folder)
        model = tsi.identify(benchmark.train, max_warmup=benchmark.window)
        for number, test in enumerate(benchmark.tests, 1):
            cells = measure(model, test, benchmark.window, options.level)
            print(f"| {name} | {number} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
