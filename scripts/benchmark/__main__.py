"""Time every feature beside its peers, and print a Markdown table. See docs/benchmarks.md."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import disturbed
import doors
import fitting
import regression
import running
from harness import HEADER, Bench, machine

CASES = {
    case.__name__.replace("_", "-"): case
    for module in (regression, fitting, running, disturbed, doors)
    for case in module.CASES
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python scripts/benchmark",
        description=__doc__,
        epilog="cases:\n" + "\n".join(f"  {name:20}{case.__doc__}" for name, case in CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--quick", action="store_true", help="only the smallest size of each job")
    parser.add_argument("--device", default="cpu", help="where torchsysid runs, such as cuda")
    parser.add_argument("--data", type=Path, help="the folder of the public benchmark sets")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(CASES)}")
    try:
        bench = Bench(arguments.quick, arguments.device, arguments.data)
    except (AssertionError, RuntimeError) as error:
        parser.error(f"cannot use --device {arguments.device}: {error}")
    if arguments.child:
        CASES[arguments.child](bench)
        return 0

    # Each case gets a new process, in which OpenBLAS picks its own routines.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    print(f"{machine(bench.device)}\n\n{HEADER}", flush=True)
    failed = []
    for name in arguments.cases or CASES:
        print(f"| **{name}** |", flush=True)
        command = [sys.executable, *sys.argv, "--child", name]
        if subprocess.run(command, env=environment).returncode:
            failed.append(name)
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
