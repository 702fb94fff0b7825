"""A plant's free-run error, with an initial state of its own for each piece of the data."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData, spans
from torchsysid.dynamics.loops import LOST
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.runs import guarded_run
from torchsysid.dynamics.stability import STABLE, LinearPart
from torchsysid.dynamics.transition import Transition
from torchsysid.regressors.compiled import chunk_rows
from torchsysid.support import ranks
from torchsysid.support.checks import as_array
from torchsysid.support.threads import spread
from torchsysid.training.loss import logistic_weight
from torchsysid.training.objective import Objective

HEAD = 128  # the first samples of a piece, which show its quick response
THREAD_PIECE = 512  # samples; a shorter piece is not worth handing to a thread
PENALISED_RUN = 3000  # samples, beyond which an unstable pole's penalty grows no further
OVERFLOWED = 1e100  # a chaotic run's derivatives grow past this, and say nothing of where to go


class FreeRunCriterion(Objective):
    """The error of simulating each piece from its own initial state, which is estimated too.

    The initial states are eliminated from the normal equations piece by piece, so their number
    costs nothing, and the Jacobian exists only a chunk at a time.

    Args:
        plant: What is trained.
        pieces: From `cut`.
        clean: The same pieces without spikes, to take the first guess of each state from.
        directions: As in `Prior`.
        keep_stable: Whether unstable poles of the linear part are penalised.

    Attributes:
        states: The initial state of each piece.
        overflowed: Whether a run was lost in the last call of `residuals`.
        emphasis: For each output, a factor on the first `HEAD` errors of every piece.
    """

    serial = True

    def __init__(
        self,
        plant: Plant,
        pieces: Sequence[IOData],
        clean: Sequence[IOData] | None = None,
        directions: Tensor | None = None,
        keep_stable: bool = False,
    ) -> None:
        self.plant, self.pieces, self.keep_stable = plant, pieces, keep_stable
        self.transition = plant.transition()
        self.parameters = self.transition.parameters
        self.directions = None if directions is None else as_array(directions)
        n = plant.lead_in
        self.data = [(as_array(piece.u[n:]), as_array(piece.y[n:])) for piece in pieces]
        self._level, self.scale = plant.output_level, plant.output_spread
        self.state_level, self.state_scale = map(as_array, plant.state_scaling())
        self.states = np.zeros((0, self.transition.order))
        if pieces:
            with torch.no_grad():
                self.states = as_array(plant.starting_states(clean or pieces))
        self.emphasis, self.overflowed = np.ones(plant.n_y), False

        self._n_parameters = sum(parameter.numel() for parameter in self.parameters)
        self._linear: LinearPart | None = self.transition.linear_part if keep_stable else None
        self._instability = STABLE
        # A pole that would double a run costs several times as much as all the errors.
        longest = max(ranks.each(max(map(len, pieces), default=0)))
        self._stiffness = sum(ranks.each(len(self))) * min(longest, PENALISED_RUN) ** 2
        # The states at the last linearisation, and how each responds to a step in the parameters.
        self._linearized_at, self._responses = self.states, list[np.ndarray]()

    def __len__(self) -> int:
        return sum(len(u) for u, _ in self.data)

    def targets(self) -> Tensor:
        return self._joined([y for _, y in self.data])

    def residuals(self) -> Tensor:
        self._measure_instability()
        transition = self.transition.refreshed()
        self.overflowed = False
        shaped = self._for_each_piece(lambda index: self._shaped(self._errors(transition, index)))
        return self._joined(list(shaped))

    def errors(self) -> list[np.ndarray]:
        """Of each piece's run, in physical units."""
        transition = self.transition.refreshed()
        return [self._errors(transition, index) for index in range(len(self.data))]

    def _errors(self, transition: Transition, index: int) -> np.ndarray:
        (u, y), state = self.data[index], self.states[index]
        level, lost = self._level, LOST * self.scale
        correction = self.plant.disturbance.correction(y[None])
        modelled = guarded_run(transition, state[None], u[None], level, lost, correction).y[0]
        if np.isinf(modelled[-1:]).any():
            modelled, self.overflowed = np.minimum(modelled, level + lost), True
        return y - modelled

    def _shaped(self, errors: np.ndarray) -> np.ndarray:
        """One run's errors as the loss sees them."""
        errors[:HEAD] *= self.emphasis
        return errors

    def _unknowns(self) -> int:
        """How many the normal equations have, once the initial states are out of them."""
        return self._n_parameters if self.directions is None else self.directions.shape[1]

    def rmse(self) -> float:
        """Without emphasis, in standard deviations, averaged over the outputs."""
        plain = copy.copy(self)
        plain.emphasis = np.ones_like(self.emphasis)
        return float(plain.residuals().square().nanmean(0).sqrt().nanmean())

    def penalty(self, beta: Tensor) -> float:
        unusual = float(ranks.total(beta.new_tensor(np.square(self._offsets()).sum())))
        distances = self._instability.distances
        unstable = self._stiffness * float(beta.mean()) * float(distances @ distances)
        return (_state_pull(beta) * unusual + unstable) / 2

    def normal_equations(self, beta: Tensor) -> tuple[Tensor, float]:
        transition, pull = self.transition.refreshed(), _state_pull(beta)
        size = self._unknowns()
        parameters_and_error = np.r_[:size, size + transition.live]
        total, spare, responses = np.zeros((size + 1, size + 1)), 0.0, []
        matrices = self._for_each_piece(partial(self._piece, transition, as_array(beta)))
        for matrix, offset in zip(matrices, self._offsets(), strict=True):
            # The Schur complement takes this piece's initial state out of the equations.
            own, coupling = matrix[size:-1, size:-1], matrix[size:-1, parameters_and_error]
            coupling[:, -1] -= pull * offset
            response = np.linalg.solve(own + np.diag(1e-9 * own.diagonal() + pull), coupling)
            responses.append(response)
            total[:size, :size] += matrix[:size, :size]
            total[-1, :size] += matrix[-1, :size]
            total -= coupling.T @ response
            spare += coupling[:, -1] @ response[:, -1] / 2
        self._linearized_at, self._responses = self.states, responses

        if ranks.rank() == 0:
            distances, slopes, block = self._instability
            total[block, block] += self._stiffness * float(beta.mean()) * slopes.T @ slopes
            total[-1, block] -= self._stiffness * float(beta.mean()) * distances @ slopes
        return torch.from_numpy(total).to(beta.device), spare

    def follow(self, step: Tensor | None, fraction: float) -> None:
        self.states = self._linearized_at
        if step is None:
            self._measure_instability()
        elif self._responses:
            live, self.states = self.transition.live, self.states.copy()
            moves = np.array(self._responses) @ np.r_[-as_array(step), fraction]
            self.states[:, :live] += moves * self.state_scale[:live]

    def _piece(self, transition: Transition, beta: np.ndarray, index: int) -> np.ndarray:
        with np.errstate(all="ignore"):
            gram = self._gram(transition, beta, index)
        return gram if np.abs(gram).max() < OVERFLOWED else np.zeros_like(gram)

    def _gram(self, transition: Transition, beta: np.ndarray, index: int) -> np.ndarray:
        """`[J e]ᵀ W [J e]` of one piece, with columns for its initial state before the last."""
        (u, y), size = self.data[index], self._n_parameters
        if transition.has_normal_matrix and self.directions is None:
            errors, emphasis = self._errors(transition, index) / self.scale, np.ones_like(y)
            emphasis[:HEAD] = self.emphasis
            weights = np.nan_to_num(emphasis**2 * logistic_weight(emphasis * errors, beta))
            scales = self.state_scale, self.scale
            return transition.normal_matrix(
                self.states[index], *scales, u, np.nan_to_num(errors), weights
            )
        rows = transition.jacobian(self.states[index], self.state_scale, self.scale)
        total, head = 0.0, HEAD if (self.emphasis != 1).any() else 0
        for span in [*spans(head), *spans(len(u), chunk_rows(size, y.shape[1]), head)]:
            if span.stop <= head:
                J = rows(u[span], y[span], beta / self.emphasis**2)
                J *= np.tile(self.emphasis, len(u[span]))[:, None]
            else:
                J = rows(u[span], y[span], beta)
            if self.directions is not None:
                J = np.hstack([J[:, :size] @ self.directions, J[:, size:]])
            total = total + J.T @ J
        return np.asarray(total)

    def _measure_instability(self) -> None:
        if self._linear is not None:
            self._instability = self._linear.after_step()

    def _offsets(self) -> np.ndarray:
        """The live initial states, standardised."""
        return ((self.states - self.state_level) / self.state_scale)[:, : self.transition.live]

    def _for_each_piece(self, function: Callable[[int], np.ndarray]) -> Iterator[np.ndarray]:
        indices = range(len(self.data))
        if self.transition.thread_safe and len(self) > THREAD_PIECE * len(self.data):
            return spread(function, indices)
        return map(function, indices)

    def _joined(self, parts: list[np.ndarray]) -> Tensor:
        joined = np.concatenate([np.zeros((0, len(self.scale))), *parts]) / self.scale
        return torch.from_numpy(joined).to(self.plant.mean.device)


def _state_pull(beta: Tensor) -> float:
    """How firmly initial states are kept typical. Free ones would stand in for slow dynamics."""
    return float(beta.min().clamp(max=1)) / 2
