"""The benchmark command."""

import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, Path(__file__).parents[2] / "scripts" / "benchmark"]


def test_a_case_prints_both_sides_at_equal_accuracy():
    table = subprocess.check_output([*COMMAND, "--quick", "svr"], encoding="utf-8")
    _, _, _, error, peer, _, _, its_error, ratio = table.splitlines()[-1].strip("| ").split(" | ")
    assert (peer, its_error) == ("libsvm", error)
    assert 0 < float(error) < 0.5
    assert "×" in ratio
