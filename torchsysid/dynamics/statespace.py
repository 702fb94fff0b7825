"""A state-space model whose transition and output maps are one RBFN."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData, Records, as_records
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.freerun import cut
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.observer import WINDOW, Belief, fit_state, observer_gain
from torchsysid.dynamics.operating import linearize
from torchsysid.dynamics.wiring import Wiring
from torchsysid.errors import DataError, SettingError
from torchsysid.regressors.rbfn import RBFN
from torchsysid.support import ranks
from torchsysid.support.checks import as_array, require_count, require_positive

MAX_ORDER = 64


class StateSpace(DynamicModel):
    """`(x[k+1], y[k]) = RBFN(x[k], u[k])`; the RBFN's linear term is the usual A, B, C, D.

    `fit` starts from a stable linear model, takes centres from an SVR on what that leaves
    unexplained, and trains on the free-run error. The linear part is kept stable, up to
    integrators, and the Gaussians are bounded, so the model does not diverge.

    Args:
        order: The number of states.
        n_centers: The most centres; with 0 the model is linear.
        projection: The number of directions in which it is nonlinear; by default the best of
            1 to 3 on the training data.
        epochs: The most epochs of the final training, as in `refine`.
        prior: As in `refine`.
        seed: For the starts that are tried.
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
        epochs: int | None = None,
        prior: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__(RBFN())
        for name, count in {"order": order, "projection": projection, "epochs": epochs}.items():
            require_count(name, count)
        require_count("n_centers", n_centers, least=0)
        require_count("seed", seed, least=0)
        require_positive("prior", prior, or_zero=True)
        if order > MAX_ORDER:
            raise SettingError(f"order must be at most {MAX_ORDER}, got {order}.")
        self.order, self.n_centers, self.projection = order, n_centers, projection
        self.epochs, self.prior, self.seed = epochs, prior, seed
        for name in (*Belief._fields, "gain"):
            self.put(name, self.mean)

    @property
    def warmup(self) -> int:
        return self.order

    @property
    def lead_in(self) -> int:
        return 0

    def fit(
        self,
        data: Records,
        *,
        validation: Records | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        device: Any = None,
    ) -> Self:
        """Fit to the free-run error of one or several recordings; arguments as in `NARX.fit`."""
        from torchsysid.dynamics.growth import best_start  # both build on this class
        from torchsysid.dynamics.refine import refine

        records = [record.to(device) for record in as_records(data)]
        start = best_start(self, records)
        options: dict[str, Any] = {"validation": validation, "log_dir": log_dir}
        trained = refine(start, records, epochs=self.epochs, prior=self.prior, **options)
        self.load_state_dict(trained.state_dict())
        self.recordings = trained.recordings
        return self.to(records[0].y.device)

    def bind(self, records: Sequence[IOData]) -> Self:
        """Take channels and scaling from the data, and expect whitened states."""
        self._bind(records, Wiring.state_space(self.order, records[0].n_u, records[0].n_y))
        self.put("examples", self.mean.new_zeros(1, self.order))
        self.put("precision", torch.eye(self.order).to(self.mean))
        self.put("noise", 0.1 * self.std[: self.n_y])
        self.put("gain", self.mean.new_zeros(self.n_y, self.order + 1))
        return self

    def _scalings(self) -> tuple[Scaling, Scaling]:
        def behind_states(channels: slice) -> Scaling:
            pairs = zip(self.state_scaling(), (self.mean, self.std), strict=True)
            return Scaling(*(torch.cat([state, known[channels]]) for state, known in pairs))

        return behind_states(slice(self.n_y, None)), behind_states(slice(self.n_y))

    def state_scaling(self) -> Scaling:
        return Scaling.identity(self.order, self.mean)

    def _belief(self) -> Belief:
        return Belief(*(as_array(getattr(self, name)) for name in Belief._fields))

    def starting_states(self, pieces: Sequence[IOData]) -> Tensor:
        loop, belief = self.loop(), self._belief()
        heads = [(as_array(p.u[:WINDOW]), as_array(p.y[:WINDOW])) for p in pieces]
        return self.mean.new_tensor(np.array([fit_state(loop, belief, *head) for head in heads]))

    def _state_after(self, u: Tensor, y: Tensor) -> Tensor:
        pairs = zip(as_array(u), as_array(y), strict=True)
        ends = [self._estimates(*pair, [y.shape[1]])[0] for pair in pairs]
        return u.new_tensor(np.array(ends)).reshape(len(u), self.order)

    def _track(self, u: Tensor, y: Tensor) -> Tensor:
        return u.new_tensor(self._estimates(as_array(u), as_array(y), range(self.order, len(u))))

    def _estimates(self, u: np.ndarray, y: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
        """For each of the ascending `lengths`, the state after that many samples."""
        if np.isnan(y[: lengths[-1]]).all():
            raise DataError("The outputs hold no measured sample to estimate the state from.")
        loop, belief = self.loop(), self._belief()

        def fitted(n: int) -> np.ndarray:
            return loop.run(fit_state(loop, belief, u[:n], y[:n])[None], u[None, :n]).state

        early = [fitted(n) for n in lengths[:WINDOW] if n < WINDOW]
        if lengths[-1] < WINDOW:
            return np.concatenate(early)
        run = loop.run(
            fitted(WINDOW), u[None, WINDOW:], True, y[None, WINDOW:], as_array(self.gain)
        )
        tracked = np.concatenate([run.path[0], run.state])
        return np.concatenate([*early, tracked[np.array(lengths[len(early) :]) - WINDOW]])

    @torch.no_grad()
    def calibrate(self, records: Sequence[IOData], observer: bool = False) -> Self:
        """Learn from a run on training data which states and errors are typical."""
        pieces = [p for share in ranks.each(_arrays(cut(records, 0, 2048, 8192))) for p in share]
        loop, belief = self.loop(), self._belief()
        starts = [fit_state(loop, belief, u[:WINDOW], y[:WINDOW]) for u, y in pieces]
        runs = [loop.run(x[None], u[None], True) for x, (u, _) in zip(starts, pieces, strict=True)]
        path = np.concatenate([run.path[0] for run in runs])
        errors = np.concatenate([y - run.y[0] for run, (_, y) in zip(runs, pieces, strict=True)])
        if not np.abs(path).max() < 1e6:
            return self
        std = as_array(self.std[: self.n_y])
        noise = np.sqrt(np.nansum(errors**2, 0) / np.maximum((errors == errors).sum(0), 1))
        noise = np.where(noise > 0, noise, std).clip(1e-7 * std)
        covariance = np.atleast_2d(np.cov(path.T, bias=True)) + 1e-8 * np.eye(self.order)
        typical = np.linspace(0, len(path) - 1, 9).astype(int)
        self.put("examples", self.mean.new_tensor(np.vstack([path.mean(0), path[typical]])))
        self.put("precision", self.mean.new_tensor(np.linalg.inv(covariance)))
        self.put("noise", self.mean.new_tensor(noise))
        if observer:
            some = slice(None, None, 1 + len(path) // 64)
            inputs = np.concatenate([u for u, _ in pieces])[some]
            local = linearize(self, *(self.mean.new_tensor(part) for part in (path[some], inputs)))
            A, C = (as_array(matrix.mean(0)) for matrix in (local.A, local.C))
            longest = int(np.argmax([len(u) for u, _ in pieces]))
            run, spread = (starts[longest], *pieces[longest]), np.sqrt(covariance.diagonal())
            self.put("gain", self.mean.new_tensor(observer_gain(loop, A, C, spread, noise, run)))
        return self

    def trained_on(self, records: Sequence[IOData], **info: Any) -> Self:
        return super().trained_on(records, **info).calibrate(records, observer=True)


def _arrays(pieces: Sequence[IOData]) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(as_array(piece.u), as_array(piece.y)) for piece in pieces]
