"""A state-space model whose transition and output maps are one RBFN."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import pad

from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.errors import SettingError
from torchsysid.estimation.disturbances import train_with_disturbances
from torchsysid.estimation.resizing import usable_features
from torchsysid.estimation.starts import best_start
from torchsysid.models.hidden import HiddenStateModel
from torchsysid.models.regressor import RegressorModel
from torchsysid.regressors.flat import PARAMETERS
from torchsysid.regressors.rbfn import RBFN
from torchsysid.regressors.resizing import add_filter_state
from torchsysid.regressors.start import require_centers
from torchsysid.support import ranks
from torchsysid.support.checks import require_count, require_positive
from torchsysid.training.objective import flatten
from torchsysid.training.prior import Prior

MAX_ORDER = 64


class StateSpace(RegressorModel, HiddenStateModel):
    """`(x[k+1], y[k]) = RBFN(x[k], u[k])`; the RBFN's linear term is the usual A, B, C, D.

    `fit` starts from a stable linear model, takes centres from an SVR on what that leaves
    unexplained, and trains on the free-run error. The linear part is kept stable, up to
    integrators, and the Gaussians are bounded, so the model does not diverge.

    Args:
        order: The number of states.
        n_centers: The most centres; with 0 the model is linear.
        projection: The number of directions in which it is nonlinear; by default the best of
            1 to 3 on the training data, or of up to 8 if there are several inputs or outputs.
        delay: The dead time in samples, of all inputs or of each. It lengthens `warmup`.
        integrator: Whether the last state is a pure integrator, on which no state and no
            nonlinearity depends: a position, say, when the forces depend on speed alone.
        epochs: The most epochs of the final training, as in `refine`.
        prior: The strength of the regularisation.
        seed: For the starts that are tried.
        despike: As in `NARX`.
    """

    regressor: RBFN

    def __init__(
        self,
        order: int,
        n_centers: int = 12,
        *,
        projection: int | None = None,
        delay: int | Sequence[int] = 0,
        integrator: bool = False,
        epochs: int | None = None,
        prior: float = 1.0,
        seed: int = 0,
        despike: bool = True,
    ) -> None:
        super().__init__(order, delay, despike)
        require_count("projection", projection)
        require_count("epochs", epochs)
        require_count("n_centers", n_centers, least=0)
        require_count("seed", seed, least=0)
        require_positive("prior", prior, or_zero=True)
        if order > MAX_ORDER:
            raise SettingError(f"order must be at most {MAX_ORDER}, got {order}.")
        self.regressor = RBFN()
        self.n_centers, self.projection, self.integrator = n_centers, projection, bool(integrator)
        self.epochs, self.prior, self.seed = epochs, prior, seed

    def _start(self, records: Sequence[IOData], noise: int) -> tuple[Self, list[IOData]]:
        require_centers(self.n_centers, sum(ranks.each(sum(map(len, records)))))
        blank = StateSpace(**StateSpace.settings(self)).bind(records).cpu()
        train_with_disturbances(blank, noise)
        start, simulated = best_start(
            blank, records, self.n_centers, self.projection, self.prior, self.seed
        )
        names, device = (blank.input_names, blank.output_names), records[0].y.device
        simulated = [record.rename(*names).to(device) for record in simulated]
        on_last_rank = ranks.rank() == len(ranks.each(None)) - 1  # they must count only once
        return start.to(device), simulated if on_last_rank else []  # type: ignore[return-value]

    def with_settings_of_fit(self, prior: float, despike: bool) -> Self:
        centers, directions = len(self.regressor.centers), self.regressor.projection.shape[1]
        return self.rebuilt(
            n_centers=centers, projection=directions or None, prior=prior, despike=despike
        )

    def regressor_units(self) -> tuple[Scaling, Scaling]:
        return self._after_states(slice(self.n_y, None)), self._after_states(slice(self.n_y))

    def _kind_and_size(self) -> list[str]:
        return [self._regressor_kind(), f"order {self.order}"]

    def parameter_prior(self, records: Sequence[IOData], strength: float) -> Prior:
        """The RBFN's prior, and that a state left to itself fades at its typical speed."""
        net, n = self.regressor, self.order
        fading = torch.zeros_like(net.linear)
        fading.diagonal()[:n] = 1 / net.y_scale[:n] - 1
        if not self.integrator:
            return net.parameter_prior(strength, fading)
        fading[n - 1, n - 1] += 1
        fixed = {name: torch.zeros_like(getattr(net, name)) for name in PARAMETERS}
        fixed["linear"][n - 1, :n] = fixed["projection"][n - 1] = 1
        if n > 1 and self.n_y == 1:  # the output is smooth: only states feed it and the integrator
            fixed["linear"][n:, n - 1 :] = fixed["weights"][:, n - 1 :] = 1
        prior = net.parameter_prior(strength, fading)
        mask = flatten([fixed[name] for name in net.free_parameters()]) > 0
        return prior._replace(precision=prior.precision.masked_fill(mask, torch.inf))

    def enforce_stability(self) -> None:
        linear = self.transition().linear_part
        if linear is not None:
            linear.trim_poles()

    def with_another_state(
        self, records: Sequence[IOData], rng: np.random.Generator
    ) -> "StateSpace":
        """A model of the next order that runs like this one, which it takes the RBFN from."""
        add_filter_state(self.regressor, usable_features(self), rng)
        settings: dict[str, Any] = self.settings() | {"order": self.order + 1}
        larger = StateSpace(**settings).bind(records)
        larger.regressor, larger.disturbance = self.regressor, self.disturbance
        if self.disturbance.unstable:
            larger.disturbance.put("gain", pad(self.disturbance.gain, (1, 0)))
        larger.put("examples", pad(self.examples, (1, 0)))
        larger.put("precision", torch.block_diag(self.precision.new_ones(1, 1), self.precision))
        for name in ("noise", "mean", "std"):
            larger.put(name, getattr(self, name))
        return larger
