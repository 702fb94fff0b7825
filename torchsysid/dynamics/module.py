"""The transition of any torch module, at nearly compiled speed.

A step at a time, torch spends tens of microseconds on overhead. So a run is found by Newton's
method on the whole trajectory: the equations and their slopes are evaluated at a guess of all
samples at once, and one compiled linear recursion gives the next guess. During training the last
trajectory is a close guess. Where the iteration fails, as on a chaotic run, the plain loop goes on.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap

from torchsysid.data.record import spans
from torchsysid.dynamics.loops import LOST, linearized_rollout, linearized_sensitivity_pass
from torchsysid.dynamics.transition import NO_GAIN, Correction, JacobianRows, Run, Transition
from torchsysid.dynamics.wiring import Equations, Wiring
from torchsysid.errors import SettingError
from torchsysid.support.checks import as_array
from torchsysid.support.devices import without_autocast

PREFIX = "module."  # of the keys of `state_dict`
SHORTEST = 32  # samples; on a shorter run the plain loop needs no more calls than Newton's method
ITERATIONS = 20
POINTS = 1 << 15  # samples of all runs that are solved for at once
TRUSTED = 3.0  # standard deviations by which one iteration may move a feature, or else double it
REMEMBERED = 1 << 20  # samples of earlier trajectories that are kept as guesses


class _Trajectory(NamedTuple):
    """A batch of runs with time as the first axis. `y` holds the measurements until it is run."""

    u: np.ndarray
    points: np.ndarray
    y: np.ndarray
    path: np.ndarray

    def during(self, samples: slice) -> _Trajectory:
        """A view of some samples."""
        return _Trajectory(*(part[samples] for part in self))


class _Call(nn.Module):
    """Equations as the `forward` of a module that holds their parameters, for `torch.func`."""

    def __init__(self, owner: nn.Module, equations: Equations) -> None:
        super().__init__()
        self.owner, self.equations = owner, equations

    def forward(self, X: Tensor) -> Tensor:
        return self.equations(X)


class ModuleTransition(Transition):
    """For equations that treat each row by itself.

    Args:
        owner: The module whose parameters the equations use.
        spread: The typical spread of each feature, in the equations' dtype and on their device.
    """

    thread_safe = False  # `torch.func` swaps the owner's parameters while it differentiates

    def __init__(
        self, owner: nn.Module, equations: Equations, wiring: Wiring, spread: Tensor
    ) -> None:
        super().__init__(equations, wiring)
        self._call, self._like, self._spread = _Call(owner, equations), spread, as_array(spread)
        # Newton's method doubles the digits, so a move this small leaves only rounding errors.
        coarsest = max(torch.finfo(p.dtype).eps for p in (spread, *owner.parameters()))
        self._tolerance = coarsest**0.5
        self._guesses: dict[int, np.ndarray] = {}

    def state_dict(self) -> dict[str, Tensor]:
        return {PREFIX + name: p.detach() for name, p in self._call.owner.named_parameters()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> Self:
        """The inverse of `state_dict`. It changes the owner."""
        for name, parameter in self._call.owner.named_parameters():
            parameter.copy_(state[PREFIX + name])
        return self

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in self._call.parameters() if parameter.requires_grad]

    @property
    def differentiable(self) -> bool:
        try:
            self._derivatives(dict(self._call.named_parameters()), np.zeros((2, len(self._spread))))
        except SettingError:
            return False
        return True

    def refreshed(self) -> Self:
        return self

    def run(
        self,
        state: np.ndarray,
        u: np.ndarray,
        path: bool = False,
        correction: Correction | None = None,
    ) -> Run:
        pools = self._pool(state)
        solved = self._solve(pools, u, correction)
        states = solved.path if path else solved.path[..., :0]
        y, states = (np.ascontiguousarray(part.swapaxes(0, 1)) for part in (solved.y, states))
        return Run(y, pools[:, : self.order], states)

    def jacobian(
        self,
        state: np.ndarray,
        state_scale: np.ndarray,
        output_scale: np.ndarray,
        in_parameters: bool = True,
        gain: np.ndarray = NO_GAIN,
        in_gain: bool = False,
    ) -> JacobianRows:
        named = {
            n: p for n, p in self._call.named_parameters() if p.requires_grad and in_parameters
        }
        pools = self._pool(state[None])
        S = self._first_sensitivities(state_scale, sum(p.numel() for p in named.values()), in_gain)

        def rows(u: np.ndarray, y: np.ndarray, beta: np.ndarray) -> np.ndarray:
            solved = self._solve(pools, u[None], Correction(y[None], gain))
            derivatives = self._derivatives(named, solved.points[:, 0])
            errors, J = y - solved.y[:, 0], np.empty((y.size, S.shape[1]))
            linearized_sensitivity_pass(
                self.wiring, S, *derivatives, errors, output_scale, beta, gain, J
            )
            return J

        return rows

    @np.errstate(all="ignore")
    def _solve(
        self, pools: np.ndarray, u: np.ndarray, correction: Correction | None
    ) -> _Trajectory:
        """Run the `pools` through `(B, T, n_u)` inputs, and leave them at their final states."""
        runs, samples = u.shape[:2]
        measured, gain = correction or (np.full((runs, samples, self.wiring.n_y), np.nan), NO_GAIN)
        guess = self._guess(u)
        whole = _Trajectory(
            np.array(u.swapaxes(0, 1), order="C"),
            np.zeros((samples, runs, len(self.wiring.features))) if guess is None else guess.copy(),
            np.array(measured.swapaxes(0, 1), order="C"),
            np.empty((samples, runs, self.order)),
        )
        window = POINTS // max(runs, 1) + 1
        for span in spans(samples, window):
            part, done = whole.during(span), 0
            if len(part.u) >= SHORTEST:
                done = self._newton(pools, part, gain, guessed=guess is not None)
            self._plain_loop(pools, part.during(slice(done, None)), gain)
        if guess is None or len(guess) == len(self._guesses.get(u.ctypes.data, ())):
            self._remember(u, whole.points)
        return whole

    def _newton(self, pools: np.ndarray, part: _Trajectory, gain: np.ndarray, guessed: bool) -> int:
        """Solve as many leading samples as converge, and return their number."""
        measured, done = part.y.copy(), 0

        def recursion(rest: _Trajectory, results: np.ndarray, slopes: np.ndarray) -> np.ndarray:
            final = pools.copy()
            rest.y[:] = measured[done:]
            linearized_rollout(self.wiring, final, *rest[:2], results, slopes, *rest[2:], gain)
            return final

        if not guessed:  # then guess that the equations keep giving their first results
            held = np.repeat(self._results_at(pools, part.u[0]), len(part.u), 0)
            recursion(part, held, np.empty((*held.shape, 0)))
        for _ in range(ITERATIONS):
            rest = part.during(slice(done, None))
            before = rest.points.copy()
            try:
                final = recursion(rest, *self._linearized(before))
            except RuntimeError:  # the module has no derivative
                break
            moves = rest.points - before
            unsettled = ~(np.abs(moves) <= self._tolerance * self._spread).all((1, 2))
            if not unsettled.any():
                pools[:] = final
                return len(part.u)
            settled = int(unsettled.argmax())
            pools[:, : self.order], done = rest.path[settled], done + settled
            reach = TRUSTED * self._spread + np.abs(before - before[0])
            rest.points[settled + 1 :] = (before + np.nan_to_num(moves).clip(-reach, reach))[
                settled + 1 :
            ]
        part.y[done:] = measured[done:]
        return done

    def _plain_loop(self, pools: np.ndarray, part: _Trajectory, gain: np.ndarray) -> None:
        first = pools[:, self.wiring.features]
        for k in range(len(part.u)):
            now, results = part.during(slice(k, k + 1)), self._results_at(pools, part.u[k])
            no_slopes = np.empty((*results.shape, 0))
            linearized_rollout(self.wiring, pools, *now[:2], results, no_slopes, *now[2:], gain)
            lost = ~(np.abs(now.points[0] - first) < LOST**2 * self._spread).all(1)
            if lost.all():
                part.points[k + 1 :] = part.y[k + 1 :] = part.path[k + 1 :] = pools[:] = np.nan
                return

    @torch.no_grad()
    def _results_at(self, pools: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The equations' results at the pools' states, `(1, B, results)`."""
        points = np.concatenate([pools[:, : self.order], u], 1)[:, self.wiring.features]
        return as_array(self.equations(torch.from_numpy(points).to(self._like)))[None]

    def _linearized(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The results at `(T, B, features)` points, and their slopes in the features."""
        with torch.inference_mode(False), torch.enable_grad(), without_autocast(self._like):
            X = torch.from_numpy(points).to(self._like).flatten(0, 1).requires_grad_()
            f = self.equations(X)
            # Rows do not affect each other, so the gradient of their sum holds that of each.
            slopes = [torch.autograd.grad(total, X, retain_graph=True)[0] for total in f.sum(0)]
        batch = points.shape[:2]
        return as_array(f.unflatten(0, batch)), as_array(torch.stack(slopes, 1).unflatten(0, batch))

    def _derivatives(
        self, named: Mapping[str, Tensor], points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of each sample's results: in the `named` parameters, and in the features."""

        def row(parameters: dict[str, Tensor], x: Tensor) -> Tensor:
            return functional_call(self._call, parameters, x[None])[0]

        try:
            with torch.inference_mode(False), torch.no_grad(), without_autocast(self._like):
                X = torch.from_numpy(points).to(self._like)
                parts, slopes = vmap(jacrev(row, (0, 1)), (None, 0))(named, X)
        except (RuntimeError, ValueError) as error:
            raise SettingError(
                f"torch.func cannot differentiate this module row by row: {error} Train it on "
                "free runs by tsi.FreeRun instead."
            ) from error
        columns = [part.reshape(*slopes.shape[:2], -1).to(slopes) for part in parts.values()]
        return as_array(torch.cat([slopes[..., :0], *columns], 2)), as_array(slopes)

    def _guess(self, u: np.ndarray) -> np.ndarray | None:
        """The features of the last run through the same inputs, or through inputs that hold them.

        Inputs are known by their address. A wrong match only costs iterations.
        """
        if len(u) == 1 and u.size:
            for address, points in self._guesses.items():
                first, remainder = divmod(u.ctypes.data - address, u[0, 0].nbytes)
                if not remainder and 0 <= first <= len(points) - u.shape[1]:
                    return points[first : first + u.shape[1]]
        return None

    def _remember(self, u: np.ndarray, points: np.ndarray) -> None:
        if len(u) == 1 and len(points) >= SHORTEST and np.abs(points).max() < LOST**2:
            if sum(map(len, self._guesses.values())) > REMEMBERED:
                self._guesses.clear()
            self._guesses[u.ctypes.data] = points
