"""A model's free-run error, with an initial state of its own for each piece of the data."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData, spans
from torchsysid.dynamics.loops import LOST
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.rollout import Loop
from torchsysid.dynamics.stability import excess
from torchsysid.errors import DataError
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.compiled import chunk_rows, layout
from torchsysid.support import ranks
from torchsysid.support.checks import as_array
from torchsysid.support.threads import spread
from torchsysid.training.objective import Objective

HEAD = 128
LONGEST = 32_768  # longer records are cut, so that their pieces can run side by side


def cut(
    records: Sequence[IOData], lead_in: int, horizon: int = LONGEST, samples: int | None = None
) -> list[IOData]:
    """Pieces without missing inputs that run for at most `horizon` samples after a `lead_in`.

    With `samples`, an evenly spread choice of them that holds about that many.
    """
    pieces = []
    for record in records:
        for stretch in record.stretches():
            start, stop = stretch.start + lead_in, stretch.stop
            edges = np.linspace(start, stop, max(-(-(stop - start) // horizon), 0) + 1).astype(int)
            pieces += [record[a - lead_in : b] for a, b in pairwise(edges.tolist())]
    if not pieces:
        raise DataError(f"No stretch of the data without missing inputs is longer than {lead_in}.")
    lengths = ranks.each([len(piece) for piece in pieces])
    everyone = sum(map(len, lengths))
    count = everyone if samples is None else round(everyone * samples / sum(map(sum, lengths)))
    if count >= everyone:
        return pieces
    chosen = ((np.arange(max(count, 1)) + 0.5) * everyone / max(count, 1)).astype(int)
    chosen -= sum(map(len, lengths[: ranks.rank()]))
    return [pieces[i] for i in chosen if 0 <= i < len(pieces)]


def _state_pull(beta: Tensor) -> float:
    """How firmly initial states are kept typical. Free ones would stand in for slow dynamics."""
    return float(beta.min().clamp(max=1)) / 2


class FreeRunError(Objective):
    """The error of simulating each piece from its own initial state, which is estimated too.

    The initial states are eliminated from the normal equations piece by piece, so their number
    costs nothing, and the Jacobian exists only a chunk at a time.

    Args:
        model: A model with a built-in regressor.
        pieces: From `cut`.
        guides: The same pieces without spikes, to take the first guess of each state from.
        directions: As in `Prior`.
        guarded: Whether unstable poles of the linear part are penalised.

    Attributes:
        overflowed: Whether a run was lost in the last call of `residuals`.
        emphasis: For each output, a factor on the first `HEAD` errors of every piece.
    """

    serial = True

    def __init__(
        self,
        model: DynamicModel,
        pieces: Sequence[IOData],
        guides: Sequence[IOData] | None = None,
        directions: Tensor | None = None,
        guarded: bool = False,
    ) -> None:
        flat, regressor, n = model.flat(), model.regressor, model.lead_in
        assert isinstance(regressor, Regressor)
        self.model, self.pieces, self.guarded = model, pieces, guarded
        self._loop = partial(Loop, flat, model.wiring())  # `flat` shares the trained tensors
        self.parameters = list(regressor.free().values())
        self.starts = layout(flat, regressor.free())
        self.directions = None if directions is None else as_array(directions)
        self.data = [(as_array(piece.u[n:]), as_array(piece.y[n:])) for piece in pieces]
        self.scale = as_array(model.std[: model.n_y])
        self.state_level, self.state_scale = map(as_array, model.state_scaling())
        with torch.no_grad():
            guess = model.starting_states(guides or pieces) if pieces else model.shifts[None][:0]
        self.states, self._live = as_array(guess), model.wiring().live
        # A pole that would double a run costs several times as much as all the errors.
        longest = max(ranks.each(max(map(len, pieces), default=0)))
        self._stiffness = sum(ranks.each(len(self))) * min(longest, 3000) ** 2
        self._beyond, self.emphasis = np.zeros(0), np.ones(model.n_y)
        self._anchors: tuple[np.ndarray, list[np.ndarray]] = self.states, []

    def __len__(self) -> int:
        return sum(len(u) for u, _ in self.data)

    def targets(self) -> Tensor:
        return self._joined([y for _, y in self.data])

    def _joined(self, parts: list[np.ndarray]) -> Tensor:
        joined = np.concatenate([np.zeros((0, len(self.scale))), *parts]) / self.scale
        return torch.from_numpy(joined).to(self.model.mean.device)

    def residuals(self) -> Tensor:
        loop, lost = self._loop(), LOST * self.scale
        if self.guarded:
            self._beyond = excess(loop)[0]
        level, self.overflowed = as_array(self.model.mean[: len(lost)]), False

        def errors(index: int) -> np.ndarray:
            u, y = self.data[index]
            modelled = loop.run(self.states[index, None], u[None]).y[0]
            if not (near := np.abs(modelled - level) < lost).all():
                modelled, self.overflowed = np.where(near, modelled, level + lost), True
            error = y - modelled
            error[:HEAD] *= self.emphasis
            return error

        return self._joined(list(self._each(errors)))

    def rmse(self) -> float:
        """Without emphasis, in standard deviations, averaged over the outputs."""
        plain = copy.copy(self)
        plain.emphasis = self.emphasis**0
        return float(plain.residuals().square().nanmean(0).sqrt().nanmean())

    def _each(self, function: Callable[[int], np.ndarray]) -> Iterator[np.ndarray]:
        long = len(self) > 512 * len(self.data)  # short pieces are not worth handing to a thread
        return (spread if long else map)(function, range(len(self.data)))  # type: ignore[operator]

    def penalty(self, beta: Tensor) -> float:
        unusual = float(ranks.total(beta.new_tensor(np.square(self._offsets()).sum())))
        unstable = self._stiffness * float(beta.mean()) * float(self._beyond @ self._beyond)
        return (_state_pull(beta) * unusual + unstable) / 2

    def _offsets(self) -> np.ndarray:
        """The live initial states, standardised."""
        return ((self.states - self.state_level) / self.state_scale)[:, : self._live]

    def normal_equations(self, beta: Tensor) -> tuple[Tensor, float]:
        loop = self._loop()
        size = self.starts[-1] if self.directions is None else self.directions.shape[1]
        kept = np.r_[:size, size + loop.wiring.live]
        total, spare, responses = np.zeros((size + 1, size + 1)), 0.0, []
        matrices, pull = self._each(partial(self._piece, loop, as_array(beta))), _state_pull(beta)
        for matrix, offset in zip(matrices, self._offsets(), strict=True):
            own, coupling = matrix[size:-1, size:-1], matrix[size:-1, kept]
            coupling[:, -1] -= pull * offset
            damping = np.diag(1e-9 * own.diagonal() + pull)
            responses.append(response := np.linalg.solve(own + damping, coupling))
            total[:size, :size] += matrix[:size, :size]
            total[-1, :size] += matrix[-1, :size]
            total -= coupling.T @ response
            spare += coupling[:, -1] @ response[:, -1] / 2
        self._anchors = self.states, responses
        if len(self._beyond) and ranks.rank() == 0:
            beyond, slopes = excess(loop)
            block = slice(self.starts[1], self.starts[1] + slopes.shape[1])
            total[block, block] += self._stiffness * float(beta.mean()) * slopes.T @ slopes
            total[-1, block] -= self._stiffness * float(beta.mean()) * beyond @ slopes
        return torch.from_numpy(total).to(beta.device), spare

    def _piece(self, loop: Loop, beta: np.ndarray, index: int) -> np.ndarray:
        (u, y), size = self.data[index], self.starts[-1]
        rows = loop.jacobian(self.states[index], self.state_scale, self.starts, self.scale)
        total, head = 0.0, HEAD * bool((self.emphasis != 1).any())
        with np.errstate(all="ignore"):
            for span in [*spans(head), *spans(len(u), chunk_rows(size, y.shape[1]), head)]:
                if span.stop <= head:
                    J = rows(u[span], y[span], beta / self.emphasis**2)
                    J *= np.tile(self.emphasis, len(u[span]))[:, None]
                else:
                    J = rows(u[span], y[span], beta)
                if self.directions is not None:
                    J = np.hstack([J[:, :size] @ self.directions, J[:, size:]])
                total = total + J.T @ J
        # A chaotic run's derivatives overflow, and say nothing about where to go.
        return np.asarray(total) if np.abs(total).max() < 1e100 else np.zeros_like(total)

    def follow(self, step: Tensor | None, fraction: float) -> None:
        self.states, responses = self._anchors
        if step is None and self.guarded:
            self._beyond = excess(self._loop())[0]
        if step is not None and responses:
            live = self._live
            self.states = self.states.copy()
            moves = np.array(responses) @ np.r_[-as_array(step), fraction]
            self.states[:, :live] += moves * self.state_scale[:live]
