import runpy
from pathlib import Path

import pytest
import torch

import torchsysid as tsi
from torchsysid.errors import SettingError

PROGRAM = Path(__file__).with_name("two_ranks.py")


@pytest.mark.filterwarnings("ignore:::lightning")
def test_two_ranks_with_uneven_shares_give_the_models_of_one(run_python, loopback, tmp_path):
    run_python(PROGRAM, tmp_path)
    expected = runpy.run_path(str(PROGRAM))["results"](devices=1)
    for rank in range(2):
        found = torch.load(tmp_path / f"{rank}.pt")
        gaps = {name: float((found[name] - expected[name]).abs().max()) for name in expected}
        assert {name: gap for name, gap in gaps.items() if not gap < 1e-6} == {}


def test_across_ranks_needs_a_process_group():
    with pytest.raises(SettingError, match="init_process_group"), tsi.across_ranks():
        pass
