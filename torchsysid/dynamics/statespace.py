"""A state-space model whose transition and output maps are one RBFN."""

import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData, Records, as_records
from torchsysid.data.scaling import Scaling
from torchsysid.data.screening import screen
from torchsysid.dynamics.freerun import cut
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.observer import WINDOW, Belief, error_sizes, fit_state, observer_gain
from torchsysid.dynamics.operating import linearize
from torchsysid.dynamics.rollout import Loop
from torchsysid.dynamics.wiring import Wiring
from torchsysid.errors import DataError, SettingError
from torchsysid.regressors.flat import PARAMETERS
from torchsysid.regressors.rbfn import RBFN
from torchsysid.regressors.start import require_centers
from torchsysid.support import ranks
from torchsysid.support.checks import as_array, require_count, require_positive
from torchsysid.training.descent import redundancy
from torchsysid.training.objective import flatten
from torchsysid.training.prior import Prior

MAX_ORDER = 64
EXAMPLES = 16


class StateSpace(DynamicModel):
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
    examples: Tensor
    precision: Tensor
    noise: Tensor
    gain: Tensor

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
        super().__init__(RBFN())
        for name, count in {"order": order, "projection": projection, "epochs": epochs}.items():
            require_count(name, count)
        require_count("n_centers", n_centers, least=0)
        require_count("seed", seed, least=0)
        require_positive("prior", prior, or_zero=True)
        for samples in delay if isinstance(delay, Sequence) else [delay]:
            require_count("delay", samples, least=0)
        if order > MAX_ORDER:
            raise SettingError(f"order must be at most {MAX_ORDER}, got {order}.")
        self.order, self.n_centers, self.projection = order, n_centers, projection
        self.integrator, self.despike = bool(integrator), despike
        self.delay, self.epochs, self.prior, self.seed = delay, epochs, prior, seed
        for name in (*Belief._fields, "gain"):
            self.put(name, self.mean)

    @property
    def warmup(self) -> int:
        return self.order + self.lead_in

    @property
    def lead_in(self) -> int:
        return max(self.delay, default=0) if isinstance(self.delay, Sequence) else self.delay

    def fit(
        self,
        data: Records,
        *,
        validation: Records | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        device: Any = None,
    ) -> Self:
        """Fit to the free-run error of one or several recordings; arguments as in `NARX.fit`."""
        from torchsysid.dynamics.growth import best_start  # which builds on this class
        from torchsysid.dynamics.refine import labelled, total_loss, train_copy, untrained_copy

        records = [record.to(device) for record in as_records(data)]
        require_centers(self.n_centers, sum(ranks.each(sum(map(len, records)))))
        screened = screen(records, self.despike)
        start, lessons = best_start(self, screened.clean)
        everything = replace(screened, measured=[*screened.measured, *lessons])
        logs = {"validation": validation, "log_dir": log_dir}
        after = train_copy(start, everything, self.epochs, self.prior, **logs)
        before = untrained_copy(start, everything, after)
        refined = total_loss(after.errors, after.beta) <= total_loss(before.errors, after.beta)
        self.load_state_dict(labelled(after if refined else before, screened, refined).state_dict())
        self.trained_on(screened.clean)  # which gives `predict` its observer
        reviewed = screened.reviewed(self.predict)
        super().trained_on(reviewed.clean, **reviewed.counts())
        return self.to(screened.clean[0].y.device)

    def bind(self, records: Sequence[IOData]) -> Self:
        """Take channels and scaling from the data, and expect whitened states."""
        n_u, n_y = records[0].n_u, records[0].n_y
        delays: Any = [self.delay] * n_u if isinstance(self.delay, Integral) else self.delay
        if len(delays) != n_u:
            raise SettingError(f"delay has {len(delays)} entries for {n_u} inputs.")
        self._bind(records, Wiring.state_space(self.order, delays, n_y))
        self.facts["delays"] = [int(samples) for samples in delays]
        self.put("noise", 0.1 * self.std[:n_y])
        return self.expect_whitened()

    def expect_whitened(self) -> Self:
        """Forget what `calibrate` learnt about the states."""
        self.put("examples", self.mean.new_zeros(1, self.order))
        self.put("precision", torch.eye(self.order).to(self.mean))
        self.put("gain", self.mean.new_zeros(self.n_y, self.order + 1))
        return self

    def _behind_states(self, channels: slice | list[int]) -> Scaling:
        pad = torch.nn.functional.pad
        before = (self.order, 0)
        return Scaling(pad(self.mean[channels], before), pad(self.std[channels], before, value=1.0))

    def _scalings(self) -> tuple[Scaling, Scaling]:
        return self._behind_states(slice(self.n_y, None)), self._behind_states(slice(self.n_y))

    def state_scaling(self) -> Scaling:
        delays = self._fact("delays")
        return self._behind_states([self.n_y + i for i, n in enumerate(delays) for _ in range(n)])

    def core(self) -> Loop:
        """The loop without its dead time, for inputs that are already `aligned`."""
        return Loop(self.flat(), Wiring.state_space(self.order, [0] * self.n_u, self.n_y))

    def aligned(self, u: Tensor, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The samples after `lead_in`, with each input delayed by its dead time."""
        times = np.arange(self.lead_in, len(u))[:, None] - np.array(self.facts["delays"], int)
        return np.take_along_axis(as_array(u), times, 0), as_array(y[self.lead_in :])

    def _with_history(self, x: np.ndarray, u: Tensor, times: Sequence[int]) -> Tensor:
        """Full states: the hidden `x`, and the inputs under way at each of `times`."""
        ago = [(lag + 1, i) for i, delay in enumerate(self.facts["delays"]) for lag in range(delay)]
        lags, channels = np.array(ago, int).reshape(-1, 2).T
        return self.mean.new_tensor(
            np.c_[x, as_array(u)[np.array(times)[:, None] - lags, channels]]
        )

    def belief(self, strength: float) -> Prior:
        """The RBFN's prior, and that a state left to itself fades at its typical speed."""
        net, n = self.regressor, self.order
        fading = torch.zeros_like(net.linear)
        fading.diagonal()[:n] = 1 / net.y_scale[:n] - 1
        if not self.integrator:
            return net.belief(strength, fading)
        fading[n - 1, n - 1] += 1
        fixed = {name: torch.zeros_like(getattr(net, name)) for name in PARAMETERS}
        fixed["linear"][n - 1, :n] = fixed["projection"][n - 1] = 1
        if n > 1 and self.n_y == 1:  # the output is smooth: only states feed it and the integrator
            fixed["linear"][n:, n - 1 :] = fixed["weights"][:, n - 1 :] = 1
        prior, mask = net.belief(strength, fading), flatten([fixed[name] for name in net.free()])
        return prior._replace(precision=prior.precision.masked_fill(mask > 0, torch.inf))

    def _expected(self) -> Belief:
        return Belief(*(as_array(getattr(self, name)) for name in Belief._fields))

    def starting_states(self, pieces: Sequence[IOData]) -> Tensor:
        loop, belief, n = self.core(), self._expected(), self.lead_in
        heads = [(piece.u[: n + 4 * WINDOW], piece.y[: n + 4 * WINDOW]) for piece in pieces]
        states = [fit_state(loop, belief, *self.aligned(*head))[None] for head in heads]
        return torch.cat(
            [self._with_history(x, u, [n]) for x, (u, _) in zip(states, heads, strict=True)]
        )

    def _state_after(self, u: Tensor, y: Tensor) -> Tensor:
        ends = [self._estimates(*pair, [y.shape[1]]) for pair in zip(u, y, strict=True)]
        return torch.cat([u.new_zeros(0, len(self.shifts)), *ends])

    def _track(self, u: Tensor, y: Tensor) -> Tensor:
        return self._estimates(u, y, range(self.warmup, len(u)))

    def _estimates(self, inputs: Tensor, outputs: Tensor, times: Sequence[int]) -> Tensor:
        """The state at each of the ascending `times`, from the samples before it."""
        if outputs[: times[-1]].isnan().all():
            raise DataError("The outputs hold no measured sample to estimate the state from.")
        loop, belief, (u, y) = self.core(), self._expected(), self.aligned(inputs, outputs)
        lengths = np.array(times) - self.lead_in

        def fitted(n: int) -> np.ndarray:
            return loop.run(fit_state(loop, belief, u[:n], y[:n])[None], u[None, :n]).state

        states = [fitted(n) for n in lengths[lengths < WINDOW]]
        if lengths[-1] >= WINDOW:
            rest = u[None, WINDOW:], True, y[None, WINDOW:]
            run = loop.run(fitted(WINDOW), *rest, as_array(self.gain))
            states.append(np.r_[run.path[0], run.state][lengths[len(states) :] - WINDOW])
        return self._with_history(np.concatenate(states), inputs, times)

    @torch.no_grad()
    def calibrate(
        self, pieces: Sequence[IOData], starts: np.ndarray | None = None, observer: bool = False
    ) -> Self:
        """Learn which states and errors are typical, from runs over pieces of training data.

        Args:
            pieces: From `cut`.
            starts: Their first states, if known.
            observer: Whether to choose the gain with which `predict` follows measurements, too.
        """
        starts = as_array(self.starting_states(pieces)) if starts is None else starts
        own = [
            (x[: self.order], *self.aligned(p.u, p.y)) for x, p in zip(starts, pieces, strict=True)
        ]
        cases, loop = [case for share in ranks.each(own) for case in share], self.core()
        runs = [loop.run(x[None], u[None], True) for x, u, _ in cases]
        path = np.concatenate([run.path[0] for run in runs])
        errors = np.concatenate([y - run.y[0] for run, (*_, y) in zip(runs, cases, strict=True)])
        if not np.abs(path).max() < 1e6:
            return self
        std = as_array(self.std[: self.n_y])
        noise, local = (
            np.where(size > 0, size, std).clip(1e-7 * std) for size in error_sizes(errors)
        )
        covariance = np.atleast_2d(np.cov(path.T, bias=True)) + 1e-8 * np.eye(self.order)
        typical = np.linspace(0, len(path) - 1, EXAMPLES).astype(int)
        self.put("examples", self.mean.new_tensor(np.vstack([path.mean(0), path[typical]])))
        # Errors that repeat each other say less about the state than their number suggests.
        repeats = redundancy(torch.from_numpy(errors / noise))
        self.put("precision", self.mean.new_tensor(repeats * np.linalg.inv(covariance)))
        self.put("noise", self.mean.new_tensor(local))
        if observer:
            some, n = slice(None, None, 1 + len(path) // 64), self.order
            u = self.mean.new_tensor(np.concatenate([u for _, u, _ in cases])[some])
            held = u.repeat_interleave(self.features.new_tensor(self.facts["delays"]), 1)
            at = linearize(self, torch.cat([u.new_tensor(path[some]), held], 1), u)
            A, C = as_array(at.A.mean(0))[:n, :n].copy(), as_array(at.C.mean(0))[:, :n]
            run, spread = max(cases, key=lambda case: len(case[1])), covariance.diagonal() ** 0.5
            self.put("gain", self.mean.new_tensor(observer_gain(loop, A, C, spread, noise, run)))
        return self

    def trained_on(self, records: Sequence[IOData], **info: Any) -> Self:
        super().trained_on(records, **info)
        return self.calibrate(cut(records, self.lead_in, 2048, 8192), observer=True)
