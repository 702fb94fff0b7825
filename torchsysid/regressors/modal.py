"""A linear core in modal form, with an RBFN as feedback around it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsysid.data.scaling import Scaling
from torchsysid.errors import NotFittedError
from torchsysid.linear import modal
from torchsysid.linear.spectra import power_at
from torchsysid.regressors.base import FlatMap
from torchsysid.regressors.flat import PARAMETERS, Flat
from torchsysid.regressors.rbfn import RBFN, gaussian_network
from torchsysid.regressors.start import Atoms
from torchsysid.regressors.tail import tail_degree
from torchsysid.support.checks import as_array
from torchsysid.support.devices import without_autocast
from torchsysid.training.objective import flatten
from torchsysid.training.prior import Prior

CORE = ("state_rows", "output_rows", "channels")  # in the order of a Jacobian's columns
FEEDBACK = ("weights", "centers", "widths", "projection")  # the RBFN's parameters; they come next
SLOWEST = 0.01  # the least size of a state's drive; an integrator's would be zero
# Precisions of the prior. States have unit variance, so gains are of about unit size.
GAIN_PRECISION, POLE_PRECISION, LEVEL_PRECISION = 1.0, 0.1, 1e-6
UNEXCITED = 0.01  # the inputs' power at a mode, over their mean power
USUAL_DAMPING, UNEXCITED_PRECISION = 0.05, 1e5  # of such a mode; only plain evidence overrules it


class ModalNetwork(FlatMap):
    """From `[x, u]` to `[next x, y]`, with `A` in the sections of `linear.modal`:

        w = feedback(x, u),    next x = A x + B u + E w,    y = C x + D u + F w

    Its parameters grow with the order, and not with its square. Each equation is divided by its
    `y_scale`, which for a state is the usual size of what drives it.

    It reads like the RBFN with the same map. `centers`, `widths` and `projection` are the
    feedback's parameters. `weights`, `linear` and `bias` are computed, so changing them has no
    effect.

    Attributes:
        state_rows: For each state, its row of its section of `A`, its row of `B`, and a constant.
        output_rows: For each output, its rows of `C` and `D`, and a constant.
        channels: `[E; F]` transposed: a row for each channel of `w`. It may have none.
        feedback: It has no linear term and no bias, which the core stands in for.
    """

    state_rows: Tensor
    output_rows: Tensor
    channels: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in CORE:
            self.put(name, torch.zeros(0, 0, dtype=torch.float64))
        self.feedback = RBFN()

    @property
    def fitted(self) -> bool:
        return self.feedback.fitted

    @property
    def compilable(self) -> bool:
        return super().compilable and self.feedback.compilable

    @property
    def order(self) -> int:
        """The number of states."""
        return len(self.state_rows)

    @property
    def centers(self) -> Tensor:
        """The feedback's."""
        return self.feedback.centers

    @property
    def widths(self) -> Tensor:
        """The feedback's."""
        return self.feedback.widths

    @property
    def projection(self) -> Tensor:
        """The feedback's."""
        return self.feedback.projection

    @property
    def weights(self) -> Tensor:
        """From each atom to each equation, through the channels."""
        return self.form().weights

    @property
    def linear(self) -> Tensor:
        """`[A B; C D]` transposed, with each equation divided by its `y_scale`."""
        return self.form().linear

    @property
    def bias(self) -> Tensor:
        """Each equation's constant, divided by its `y_scale`."""
        return self.form().bias

    @property
    def info(self) -> dict[str, Any]:
        """The feedback's. How the whole model's fit went is in the model's own `info`."""
        return self.feedback.info

    def as_rbfn(self) -> RBFN:
        """A separate RBFN with the same map, in which every entry of `linear` is a parameter."""
        return RBFN(tail=tail_degree(self.form())).set_flat(self.form(), PARAMETERS)

    def set_core(self, system: modal.System, channels: np.ndarray | None = None) -> Self:
        """Become a modal system of whitened states. Without `channels`, the feedback is removed."""
        rows, (n_y, n_u) = modal.block_rows(system.A), system.D.shape
        drive = np.sqrt((1 - modal.radii(rows) ** 2).clip(SLOWEST**2))
        scale, features = np.r_[drive, np.ones(n_y)], system.order + n_u - 1
        if channels is None:
            channels, nothing = np.zeros((0, len(scale))), torch.zeros(0, 0, dtype=torch.float64)
            empty = gaussian_network(nothing.reshape(0, features), 1.0, nothing, nothing.flatten())
            self.feedback.set_flat(replace(empty, centers=nothing, projection=empty.linear), ())
        tensors = {
            "state_rows": np.c_[rows, system.B] / drive[:, None],
            "output_rows": np.c_[system.C, system.D],
            "channels": channels / scale,
            "x_shift": np.zeros(features),
            "x_scale": np.ones(features),
            "y_shift": np.zeros(len(scale)),
            "y_scale": scale,
        }
        for name, values in tensors.items():
            self.put(name, torch.from_numpy(values), name in CORE and values.size > 0)
        return self

    def set_feedback(
        self, projection: Tensor, atoms: Atoms, weights: Tensor, channels: Tensor
    ) -> None:
        """Feed back `atoms(features @ projection) @ weights`."""
        flat = gaussian_network(
            atoms.centers / atoms.width, 1.0, weights, weights.new_zeros(len(channels))
        )
        flat = replace(
            flat,
            inputs=Scaling.identity(len(projection), projection),
            linear=projection.new_zeros(len(projection), len(channels)),
            projection=projection / atoms.width,
        )
        self.feedback.set_flat(flat, FEEDBACK)
        self.put("channels", channels, trainable=True)

    def add_channel(self, direction: Tensor) -> None:
        """Add a channel along a `direction` among the equations. It carries nothing yet."""
        flat = self.feedback.flat()
        bias, linear, weights = (
            pad(part, (0, 1)) for part in (flat.bias, flat.linear, flat.weights)
        )
        outputs = Scaling.identity(len(bias), bias)
        wider = replace(flat, outputs=outputs, bias=bias, linear=linear, weights=weights)
        self.feedback.set_flat(wider, FEEDBACK)
        self.put("channels", torch.cat([self.channels, direction[None]]), trainable=True)

    def core(self) -> modal.System:
        """The linear core, between standardised features and results."""
        rows, B = np.hsplit(as_array(self.state_rows * self.y_scale[: self.order, None]), [2])
        C, D = np.hsplit(as_array(self.output_rows), [self.order])
        return modal.System(modal.block_diagonal(rows), B, C, D)

    def form(self) -> Flat:
        if not self.fitted:
            raise NotFittedError("This ModalNetwork is not fitted. Call fit first.")
        n, rows, feedback = self.order, self.state_rows, self.feedback.form()
        states = torch.arange(n, device=rows.device)
        in_section = states[:, None] // 2 == states // 2
        A = rows[:, states % 2] * in_section
        equations = torch.cat([torch.cat([A, rows[:, 2:]], 1), self.output_rows])
        with without_autocast(rows):
            weights = feedback.weights @ self.channels
        return replace(
            feedback,
            inputs=Scaling(self.x_shift, self.x_scale),
            outputs=Scaling(self.y_shift, self.y_scale),
            bias=equations[:, -1],
            linear=equations[:, :-1].T,
            weights=weights,
        )

    def forward(self, X: Any) -> Tensor:
        """The equations above, at `(..., features)` points `[x, u]`."""
        net = self.form()

        def formula(x: Tensor) -> Tensor:
            v = net.inputs.apply(x)
            with without_autocast(v):
                y = net.affine(v) + self.feedback(v) @ self.channels
            return net.outputs.undo(y)

        return self._evaluate(formula, X, len(net.weights))

    def free_parameters(self) -> dict[str, Tensor]:
        core = {name: getattr(self, name) for name in CORE if getattr(self, name).requires_grad}
        return core | self.feedback.free_parameters()

    def parameter_prior(self, strength: float, inputs: Sequence[np.ndarray]) -> Prior:
        """That gains are small, poles stay where they are, and the RBFN follows its own prior.

        Args:
            strength: Of all that.
            inputs: Stretches of the standardised inputs, which show what modes they excite.
        """
        priors = []
        for name in [name for name in CORE if name in self.free_parameters()]:
            value = getattr(self, name).detach()
            mean, precision = torch.zeros_like(value), torch.full_like(value, GAIN_PRECISION)
            if name == "state_rows":
                mean[:, :2], precision[:, :2] = value[:, :2], POLE_PRECISION
                shrinkage = value.new_tensor(self._damping_of_unexcited_modes(inputs))
                mean[:, :2] *= shrinkage
                precision[shrinkage[:, 0] < 1, :2] = UNEXCITED_PRECISION
            if name != "channels":
                precision[:, -1] = LEVEL_PRECISION
            priors.append((mean, precision))
        if self.feedback.free_parameters():
            priors.append(self.feedback.parameter_prior(strength)[:2])
        mean, precision = (flatten(part) for part in zip(*priors, strict=True))
        return Prior(mean, precision, torch.zeros_like(mean).long(), strength)

    def _damping_of_unexcited_modes(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """The factor on each state's row of its section that gives it the usual damping.

        A mode outside the excited band stands in for many, and the data says little of its
        damping. Left undamped, it is slowly pumped up by the feedback.
        """
        rows = modal.block_rows(self.core().A)
        if not len(self.channels) or not inputs[0].size:
            return np.ones((self.order, 1))
        poles = modal.dominant_poles(rows)
        unexcited = (power_at(poles, inputs) < UNEXCITED).all(1) & (poles.imag != 0)
        damped_radius = np.exp(-USUAL_DAMPING * np.abs(np.angle(poles)))
        return modal.shrinkage(rows, np.where(unexcited, damped_radius, 2.0))
