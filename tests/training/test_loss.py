"""The logistic loss, its weight, and the saved state of their training."""

import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchsysid.regressors.compiled import apply_logistic_weight
from torchsysid.training.descent import Descent
from torchsysid.training.loss import Annealing, logistic_loss, logistic_weight

ERRORS = torch.linspace(-30, 30, 41, dtype=torch.float64)


def test_the_weighted_error_is_the_slope_of_the_loss():
    slope = torch.func.grad(lambda errors: logistic_loss(errors, 0.7).sum())(ERRORS)
    assert_close(logistic_weight(ERRORS, 0.7) * ERRORS, slope)


def test_tensors_arrays_and_compiled_code_get_the_same_weight():
    roots = logistic_weight(ERRORS, 0.7, power=0.5).numpy()
    assert logistic_weight(ERRORS.numpy(), 0.7) == pytest.approx(roots**2, rel=1e-14)
    J = np.ones((len(ERRORS), 2))
    for row, error in enumerate(ERRORS.tolist()):
        apply_logistic_weight(J, row, error, 0.7)
    assert J[:, 0] == pytest.approx(roots, rel=1e-14)


@pytest.mark.parametrize("error", [np.nan, np.inf])
def test_a_row_without_a_finite_error_has_no_weight(error):
    J = np.ones((1, 3))
    apply_logistic_weight(J, 0, error, 1.0)
    assert not J.any()


def test_a_stall_doubles_the_schedules_count_of_epochs():
    annealing = Annealing()
    for stalled in (False, False, True):
        annealing.advance(ERRORS[:, None], stalled)
    assert annealing.epoch == 5


def test_checkpoints_keep_the_keys_of_release_0_1_0():
    saved = {
        "_extra_state": {"stage": 1, "epoch": 7, "calm": 2, "done": True},
        "annealing._extra_state": {"clock": 9, "settled": True},
    }
    descent = Descent(Annealing())
    descent.import_facts(saved["_extra_state"])
    descent.annealing.import_facts(saved["annealing._extra_state"])
    assert (descent.stage, descent.done, descent.annealing.epoch) == (1, True, 9)
    state = descent.state_dict()
    assert {key: json.loads(state[key].numpy().tobytes())["facts"] for key in saved} == saved
