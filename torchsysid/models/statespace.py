"""A state-space model: a linear core, and an RBFN for what is not linear."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.modal import ModalTransition, Units
from torchsysid.dynamics.plant import NetworkPlant
from torchsysid.dynamics.transition import Transition
from torchsysid.dynamics.wiring import Wiring
from torchsysid.errors import SettingError
from torchsysid.estimation.centers import DENSE_ORDER
from torchsysid.estimation.disturbances import train_with_disturbances
from torchsysid.estimation.linear_start import excerpt, standardised
from torchsysid.estimation.resizing import Shape, network_of, usable_features
from torchsysid.estimation.starts import best_start
from torchsysid.linear import modal
from torchsysid.linear.fitting import LOW_ORDER, MAX_ORDER
from torchsysid.models.hidden import HiddenStateModel
from torchsysid.models.regressor import RegressorModel
from torchsysid.regressors.flat import PARAMETERS
from torchsysid.regressors.modal import ModalNetwork
from torchsysid.regressors.rbfn import RBFN
from torchsysid.regressors.resizing import add_filter_state
from torchsysid.regressors.start import require_centers
from torchsysid.regressors.tail import gaussians, require_tail, tail_degree
from torchsysid.support import ranks
from torchsysid.support.checks import require_count, require_positive
from torchsysid.training.objective import flatten
from torchsysid.training.prior import Prior

USUAL_CHANNELS = 3  # above `DENSE_ORDER`; a structure has few nonlinear parts
# The projections of the nonlinear starts: with channels; else for one input and output, or more.
FED_BACK_PROJECTIONS: tuple[int, ...] = (2, 3)
SISO_PROJECTIONS, MIMO_PROJECTIONS = (1, 2, 3, 1, 2, 1), (1, 2, 3, 4, 6, 8)
LONGEST_WINDOW = 4096  # samples that a state is fitted to; enough to tell close modes apart


class StateSpace(RegressorModel, HiddenStateModel, NetworkPlant):
    """`x[k+1] = A x[k] + B u[k] + f(x[k], u[k])` and `y[k] = C x[k] + D u[k] + g(x[k], u[k])`.

    One RBFN gives `f` and `g`. At a low order it has a result for every equation. At a high one
    `A` is in modal form, and the RBFN is fed back through a few `channels`.

    `fit` starts from a stable linear model, takes centres from an SVR on what that leaves
    unexplained, and trains on the free-run error. The linear part is kept stable, up to
    integrators, and the Gaussians are bounded, so only a `tail` can make the model diverge.

    Args:
        order: The number of states.
        n_centers: The most centres; with 0 the model is linear.
        projection: The number of directions in which it is nonlinear; by default the best of
            1 to 3 on the training data, or of up to 8 if there are several inputs or outputs.
        channels: Their number. By default there are 3 above order 12, and a result for
            every equation up to it.
        tail: As in `RBFN`.
        delay: The dead time in samples, of all inputs or of each. It lengthens `warmup`.
        integrator: Whether the last state is a pure integrator, on which no state and no
            nonlinearity depends: a position, say, when the forces depend on speed alone.
        epochs: The most epochs of the final training, as in `refine`.
        prior: The strength of the regularisation.
        seed: For the starts that are tried.
        despike: As in `NARX`.
    """

    regressor: RBFN | ModalNetwork

    def __init__(
        self,
        order: int,
        n_centers: int = 12,
        *,
        projection: int | None = None,
        channels: int | None = None,
        tail: int = 0,
        delay: int | Sequence[int] = 0,
        integrator: bool = False,
        epochs: int | None = None,
        prior: float = 1.0,
        seed: int = 0,
        despike: bool = True,
    ) -> None:
        super().__init__(order, delay, despike)
        require_count("projection", projection)
        require_count("channels", channels)
        require_count("epochs", epochs)
        require_tail(tail)
        require_count("n_centers", n_centers, least=0)
        require_count("seed", seed, least=0)
        require_positive("prior", prior, or_zero=True)
        if order > MAX_ORDER:
            raise SettingError(f"order must be at most {MAX_ORDER}, got {order}.")
        if channels and integrator:
            raise SettingError("A model with an integrator has no channels. Leave one of them out.")
        self.regressor = RBFN()
        self.channels, self.tail = channels, tail
        self.n_centers, self.projection, self.integrator = n_centers, projection, bool(integrator)
        self.epochs, self.prior, self.seed = epochs, prior, seed

    def _start(self, records: Sequence[IOData], noise: int) -> tuple[Self, list[IOData]]:
        require_centers(self.n_centers, sum(ranks.each(sum(map(len, records)))))
        blank = StateSpace(**StateSpace.settings(self)).bind(records).cpu()
        train_with_disturbances(blank, noise)
        start, simulated = best_start(blank, records, blank._shapes(), self.prior, self.seed)
        names, device = (blank.input_names, blank.output_names), records[0].y.device
        simulated = [record.rename(*names).to(device) for record in simulated]
        on_last_rank = ranks.rank() == len(ranks.each(None)) - 1  # they must count only once
        return start.to(device), simulated if on_last_rank else []  # type: ignore[return-value]

    def _shapes(self) -> list[Shape]:
        """Those of the starts that `fit` compares."""
        if not self.n_centers and not self.tail:
            return []
        fed_back = self.order > DENSE_ORDER and not self.integrator
        channels = self.channels or (USUAL_CHANNELS if fed_back else 0)
        if channels:
            sizes = FED_BACK_PROJECTIONS
        else:
            sizes = SISO_PROJECTIONS if self.n_u + self.n_y <= 2 else MIMO_PROJECTIONS
        return [Shape(self.n_centers, self.projection or n, channels, self.tail) for n in sizes]

    def with_settings_of_fit(self, prior: float, despike: bool) -> Self:
        flat, net = self.regressor.flat(), self.regressor
        return self.rebuilt(
            n_centers=gaussians(flat),
            projection=flat.projection.shape[1] or None,
            channels=(len(net.channels) or None) if isinstance(net, ModalNetwork) else None,
            tail=tail_degree(flat),
            prior=prior,
            despike=despike,
        )

    def with_order(self, order: int) -> Self:
        other = copy.deepcopy(self)
        other.order = order
        other._wire(Wiring.state_space(order, self.dead_times, self.n_y))
        return other.forget_states()

    def export_facts(self) -> dict[str, Any]:
        modal_form = isinstance(self.regressor, ModalNetwork)
        return super().export_facts() | ({"modal": True} if modal_form else {})

    def import_facts(self, facts: dict[str, Any]) -> None:
        super().import_facts(facts)
        if ("modal" in facts) != isinstance(self.regressor, ModalNetwork):
            self.regressor = (ModalNetwork() if "modal" in facts else RBFN()).to(self.mean.device)

    def structure(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        return HiddenStateModel.structure(self, facts)  # either network will do

    @torch.inference_mode(False)
    def _transition(self, wiring: Wiring) -> Transition:
        if isinstance(self.regressor, ModalNetwork) and self.compilable:
            units = Units(*self.regressor_units())
            return ModalTransition(self.regressor, units, self.equations(), wiring)
        return super()._transition(wiring)

    def restored_transition(self, state: dict[str, Tensor]) -> Transition:
        if "state_rows" not in state:
            return super().restored_transition(state)
        twin = copy.deepcopy(self).cpu().double()
        twin.regressor = ModalNetwork()
        twin.regressor.load_state_dict(state)
        return twin.transition()

    @property
    def ringing(self) -> int:
        if self.order <= LOW_ORDER or not isinstance(self.regressor, ModalNetwork):
            return 0
        typical_radius = np.quantile(modal.radii(modal.block_rows(self.regressor.core().A)), 0.75)
        return int(1 / max(1 - typical_radius, 1 / LONGEST_WINDOW))

    def regressor_units(self) -> tuple[Scaling, Scaling]:
        return self._after_states(slice(self.n_y, None)), self._after_states(slice(self.n_y))

    def _kind_and_size(self) -> list[str]:
        return [self._regressor_kind(), f"order {self.order}"]

    def parameter_prior(self, records: Sequence[IOData], strength: float) -> Prior:
        """The RBFN's prior, and that a state left to itself fades at its typical speed."""
        net, n = self.regressor, self.order
        if isinstance(net, ModalNetwork):
            inputs = [standardised(self, piece).u[:, :-1] for piece in excerpt(self, records)]
            return net.parameter_prior(strength, inputs)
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

    def with_another_state(self, rng: np.random.Generator) -> Self:
        """A model of the next order that runs like this one, whose RBFN gives every equation."""
        larger = self.with_order(self.order + 1)
        add_filter_state(network_of(larger), usable_features(self), rng)
        if self.disturbance.unstable:
            larger.disturbance.put("gain", pad(self.disturbance.gain, (1, 0)))
        larger.put("examples", pad(self.examples, (1, 0)))
        larger.put("precision", torch.block_diag(self.precision.new_ones(1, 1), self.precision))
        return larger
