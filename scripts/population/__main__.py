"""Judge `identify` and `validate` on random plants whose equations are known."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import results
import tables
from draws import EXPERIMENTS

DAILY = 3 * len(EXPERIMENTS)  # draws that take about five minutes on two cores


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first draw's seed")
    parser.add_argument("--draws", type=int, default=DAILY, help="their number")
    parser.add_argument("--seeds", type=int, nargs="+", help="run exactly these draws instead")
    parser.add_argument("--baseline", metavar="PYTHON", help="another installed version's Python")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=Path("runs/population"), help="keeps results")
    return parser.parse_args()


def baseline_results(arguments, seeds):
    """Run this script under the other interpreter, whose last line names its results."""
    command = [arguments.baseline, Path(__file__).parent, "--out", arguments.out]
    command += ["--workers", arguments.workers, "--seeds", *seeds]
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return results.stored(Path(done.stdout.splitlines()[-1]), seeds)


def main():
    arguments = parse()
    seeds = arguments.seeds or range(arguments.first, arguments.first + arguments.draws)
    folder = results.folder_of_this_version(arguments.out)
    baseline = arguments.baseline and baseline_results(arguments, seeds)
    results.complete(
        folder, seeds, arguments.workers, lambda result: print(tables.line(result), file=sys.stderr)
    )
    found = results.stored(folder, seeds)
    if baseline:
        print(f"The baseline:\n\n{tables.summary(baseline)}\n")
        print(f"Draws that changed:\n\n{tables.comparison(found, baseline)}\n\nThis version:\n")
    print(f"{tables.summary(found)}\n\nResults and models:\n{folder}")


if __name__ == "__main__":
    main()
