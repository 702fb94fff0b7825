"""A trainable copy of a model, in the parameters that its stored uncertainty describes."""

import copy
from dataclasses import replace

import numpy as np
import torch

from torchsysid.dynamics.compiled import CompiledTransition
from torchsysid.errors import SolverError
from torchsysid.estimation.anchor import Anchor
from torchsysid.models.base import DynamicModel
from torchsysid.models.stored_summary import StoredSummary
from torchsysid.regressors.expansion import Expansion
from torchsysid.regressors.priors import WEAK
from torchsysid.validation.calibration import SKETCH
from torchsysid.validation.summary import MOST_ANCHORED, Summary

USUAL_SAMPLES = 2000.0  # of a training record; files of format 1 do not say
REMEDY = "Fit it again, or use refine on the old and the new data together."


def anchor_of(summary: Summary) -> Anchor:
    """The stored one or, for a file of format 1, what its bands' covariance gives of it."""
    if summary.anchor is not None:
        return summary.anchor
    if summary.calibration is None:
        raise SolverError(
            f"This model cannot be updated. {summary.problems['calibration']} {REMEDY}"
        )
    if summary.stand_in is None:
        raise SolverError(
            "This model cannot be updated: the uncertainty of its parameters is not known, because "
            f"it has none or thousands, cannot be differentiated, or runs chaotically. {REMEDY}"
        )
    root = summary.calibration.root
    if root.shape[1] == SKETCH < root.shape[0]:
        raise SolverError(
            "This model cannot be updated: it holds only a sketch of its parameters' uncertainty, "
            f"as with over {MOST_ANCHORED:,} of them, or over {SKETCH} in a file of release 0.1.0. "
            f"{REMEDY}"
        )
    axes, sizes, _ = np.linalg.svd(root, full_matrices=False)
    share, noise = (WEAK * sizes**2).clip(max=1), summary.calibration.noise
    return Anchor(axes * sizes, share, noise, np.ones(1), np.array([USUAL_SAMPLES]))


def trainable_copy[M: DynamicModel](model: M, summary: Summary | None = None) -> M:
    """On the CPU, in float64, and without a summary of its own.

    The uncertainty in a kernel model's `summary` is that of its stand-in, which has at most a few
    hundred centres. The copy takes those.
    """
    with torch.inference_mode(False):
        twin = copy.deepcopy(model).cpu().double().eval()
    twin.summary, twin.recordings = StoredSummary(), []
    regressor, stand_in = getattr(twin, "regressor", None), summary and summary.stand_in
    if isinstance(regressor, Expansion) and isinstance(stand_in, CompiledTransition):
        own, fit_info = regressor.flat(), regressor.fit_info
        frozen = [name for name, p in regressor.named_parameters() if not p.requires_grad]
        reduced = replace(stand_in.flat, inputs=own.inputs, outputs=own.outputs)
        regressor.set_flat(reduced, [name for name, _ in regressor.named_parameters()])
        regressor.fit_info = fit_info
        for name in frozen:
            regressor.get_parameter(name).requires_grad_(False)
    return twin
