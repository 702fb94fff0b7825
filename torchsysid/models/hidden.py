"""Models with a hidden state, which has to be estimated from the measurements."""

import copy
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData, Records, as_records
from torchsysid.data.scaling import Scaling
from torchsysid.data.screening import screen
from torchsysid.dynamics import observer
from torchsysid.dynamics.disturbance import require_order
from torchsysid.dynamics.observer import WINDOW, Record, StatePrior
from torchsysid.dynamics.plant import HiddenStatePlant
from torchsysid.dynamics.transition import Correction, Transition
from torchsysid.dynamics.wiring import Wiring
from torchsysid.errors import DataError, SettingError
from torchsysid.estimation.disturbances import train_with_disturbances
from torchsysid.estimation.refining import Refining
from torchsysid.models.base import DynamicModel
from torchsysid.models.refine import labelled
from torchsysid.support import ranks
from torchsysid.support.checks import as_array, require_count
from torchsysid.support.threads import spread

FIRST_NOISE = 0.1  # of the outputs' spread, until a run has shown the size of its errors
STARTING_WINDOW = 4 * WINDOW  # samples from which a training piece's first state is guessed
OBSERVED_PIECES, OBSERVED_PIECE = 4, 2048  # of the training data, on which the observer is tuned


class HiddenStateModel(DynamicModel, HiddenStatePlant):
    """`(x[k+1], y[k]) = equations(x[k], u[k - delay])`.

    A subclass needs only its parameters and its `equations`. States should be of about unit size.

    Args:
        order: The number of states.
        delay: The dead time in samples, of all inputs or of each.
        despike: Whether sensor faults count as missing samples.

    Attributes:
        examples: With `precision` and `noise`, the `StatePrior`.
        gain: Of the observer, as in `Correction`.
        epochs: Of `fit`, as in `refine`; `prior` likewise.
    """

    examples: Tensor
    precision: Tensor
    noise: Tensor
    gain: Tensor

    epochs: int | None = None
    prior = 1.0

    def __init__(self, order: int, delay: int | Sequence[int] = 0, despike: bool = True) -> None:
        super().__init__()
        require_count("order", order)
        for samples in delay if isinstance(delay, Sequence) else [delay]:
            require_count("delay", samples, least=0)
        self.order, self.delay, self.despike = order, delay, despike
        for name in (*StatePrior._fields, "gain"):
            self.put(name, self.mean)

    @property
    def warmup(self) -> int:
        return self.order + self.lead_in

    @property
    def lead_in(self) -> int:
        return max(self.delay, default=0) if isinstance(self.delay, Sequence) else self.delay

    @property
    def dead_times(self) -> tuple[int, ...]:
        return self._delays(self.n_u)

    def _delays(self, n_u: int) -> tuple[int, ...]:
        delays: Any = [self.delay] * n_u if isinstance(self.delay, Integral) else self.delay
        return tuple(map(int, delays))

    def structure(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        if not facts:
            return super().structure(facts)
        delays = list(self._delays(len(facts["inputs"])))
        own = {"order": int(self.order), "integrator": self.integrator, "delays": delays}
        return super().structure(facts) | own

    def fit(
        self,
        data: Records,
        *,
        noise: int = 0,
        validation: Records | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        device: Any = None,
    ) -> Self:
        """Fit to the free-run error of one or several recordings; arguments as in `NARX.fit`."""
        refining = self.first_training([record.to(device) for record in as_records(data)], noise)
        held = None if validation is None else refining.start.match(validation)
        self.load_state_dict(labelled(refining, refining.run(held, log_dir)).state_dict())
        return self.to(refining.start.mean.device)

    def first_training(self, records: Sequence[IOData], noise: int) -> Refining:
        """The free-run training that `fit` runs on a copy, from a start that is made for it."""
        require_order(noise)
        screened = screen(records, self.despike)
        start, simulated = self._start(screened.clean, noise)
        return Refining(start, screened, self.epochs, self.prior, False, simulated)

    def _start(self, records: Sequence[IOData], noise: int) -> tuple[Self, list[IOData]]:
        """A copy to train, and any simulated records to train it on too."""
        start = copy.deepcopy(self).to(records[0].y.device).double().bind(records)
        train_with_disturbances(start, noise)
        return start, []

    def bind(self, records: Sequence[IOData]) -> Self:
        """Take channels and scaling from the data, and expect whitened states."""
        n_u, n_y = records[0].n_u, records[0].n_y
        delays = self._delays(n_u)
        if len(delays) != n_u:
            raise SettingError(f"delay has {len(delays)} entries for {n_u} inputs.")
        self._bind(records, Wiring.state_space(self.order, delays, n_y))
        self.put("noise", FIRST_NOISE * self.std[:n_y])
        return self.forget_states()

    def forget_states(self) -> Self:
        self.put("examples", self.mean.new_zeros(1, self.order))
        self.put("precision", torch.eye(self.order).to(self.mean))
        self.put("gain", self.mean.new_zeros(self.n_y, self.order + 1))
        return self

    def _after_states(self, channels: slice | list[int]) -> Scaling:
        """The scaling of the hidden states, which is none, followed by that of some channels."""
        before = (self.order, 0)
        return Scaling(pad(self.mean[channels], before), pad(self.std[channels], before, value=1.0))

    def state_scaling(self) -> Scaling:
        waiting = [self.n_y + i for i, delay in enumerate(self.dead_times) for _ in range(delay)]
        return self._after_states(waiting)

    def _undelayed(self) -> Transition:
        """The transition without its dead time, for inputs that are already `aligned`."""
        return self._transition(Wiring.state_space(self.order, [0] * self.n_u, self.n_y))

    def aligned(self, u: Tensor, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
        times = np.arange(self.lead_in, len(u))[:, None] - np.array(self.dead_times, int)
        return np.take_along_axis(as_array(u), times, 0), as_array(y[self.lead_in :])

    def _with_waiting_inputs(self, x: np.ndarray, u: Tensor, times: Sequence[int]) -> Tensor:
        """Full states: the hidden `x`, and the inputs in their dead time at each of `times`."""
        ago = [(lag + 1, i) for i, delay in enumerate(self.dead_times) for lag in range(delay)]
        lags, channels = np.array(ago, int).reshape(-1, 2).T
        waiting = as_array(u)[np.array(times)[:, None] - lags, channels]
        return self.mean.new_tensor(np.c_[x, waiting])

    @property
    def fitting_window(self) -> int:
        """The most samples that a first state is fitted to, before the observer takes over."""
        return max(WINDOW, self.ringing)

    def usual_gain(self) -> np.ndarray:
        return as_array(self.gain)

    def _state_prior(self) -> StatePrior:
        return StatePrior(*(as_array(getattr(self, name)) for name in StatePrior._fields))

    def starting_states(self, pieces: Sequence[IOData]) -> Tensor:
        transition, prior = self._undelayed(), self._state_prior()
        heads = [p[: self.lead_in + max(STARTING_WINDOW, self.fitting_window)] for p in pieces]

        def fitted(head: IOData) -> Tensor:
            signals = self.aligned(head.u, head.y)
            x = observer.fit_state(transition, self.disturbance, prior, *signals)
            return self._with_waiting_inputs(x[None], head.u, [self.lead_in])

        each = spread if self.ringing and transition.thread_safe else map
        return torch.cat(list(each(fitted, heads)))

    def _state_after(self, u: Tensor, y: Tensor) -> Tensor:
        ends = [self._estimates(*pair, [y.shape[1]])[0] for pair in zip(u, y, strict=True)]
        return torch.cat([u.new_zeros(0, len(self.shifts)), *ends])

    def states_along(self, u: Tensor, y: Tensor) -> Tensor:
        return self.track(u, y)[0]

    def track(self, u: Tensor, y: Tensor) -> tuple[Tensor, np.ndarray | None]:
        return self._estimates(u, y, range(self.warmup, len(u)))

    def _estimates(
        self, inputs: Tensor, outputs: Tensor, times: Sequence[int]
    ) -> tuple[Tensor, np.ndarray | None]:
        """`track` at each of the ascending `times`, from the samples before it.

        Up to `WINDOW` samples, the first state is fitted to them. Then the observer takes over,
        but the fit is repeated each time that the samples have doubled, up to `fitting_window`.
        """
        if outputs[: times[-1]].isnan().all():
            raise DataError("The outputs hold no measured sample to estimate the state from.")
        transition, prior = self._undelayed(), self._state_prior()
        (u, y), lengths = self.aligned(inputs, outputs), np.array(times) - self.lead_in

        fits = WINDOW * 2 ** np.arange(int(np.log2(self.fitting_window / WINDOW)) + 1)
        last_fit = np.where(
            lengths < WINDOW, lengths, fits[np.searchsorted(fits, lengths, "right") - 1]
        )
        arma, unmeasured = self.disturbance.arma(), np.full((1, self.n_y), np.nan)
        states, disturbances = [], []
        for n in np.unique(last_fit):
            wanted = lengths[last_fit == n]
            first = observer.fit_state(transition, self.disturbance, prior, u[:n], y[:n])
            head = transition.run(
                first[None], u[None, :n], False, self.disturbance.correction(y[None, :n])
            )
            later = slice(n, wanted[-1])
            correction = Correction(y[None, later], self.predictor_gain())
            rest = transition.run(head.state, u[None, later], True, correction)
            states.append(np.r_[rest.path[0], rest.state][wanted - n])
            if self.disturbance.with_plant:
                # A state goes with the disturbance that its own run leaves: the two are confounded.
                errors = y[: wanted[-1]] - np.r_[head.y[0], rest.y[0]]
                disturbances.append(arma.states(np.r_[errors, unmeasured])[wanted])
        full_states = self._with_waiting_inputs(np.concatenate(states), inputs, times)
        return full_states, np.concatenate(disturbances) if disturbances else None

    @torch.no_grad()
    def learn_states(self, pieces: Sequence[IOData], starts: np.ndarray | None = None) -> Self:
        self._learn_states(pieces, starts)
        return self

    def _learn_states(
        self, pieces: Sequence[IOData], starts: np.ndarray | None
    ) -> observer.TrainingRuns | None:
        """Also return the runs on all ranks' pieces, unless they diverge."""
        starts = as_array(self.starting_states(pieces)) if starts is None else starts
        pairs = zip(starts, pieces, strict=True)
        own = [Record(x[: self.order], *self.aligned(piece.u, piece.y)) for x, piece in pairs]
        records = [record for share in ranks.each(own) for record in share]
        runs = observer.TrainingRuns(
            self._undelayed(), self.disturbance, records, self.output_spread
        )
        if not runs.bounded:
            return None
        for name, value in runs.state_prior()._asdict().items():
            self.put(name, self.mean.new_tensor(value))
        return runs

    @torch.no_grad()
    def trained_on(self, records: Sequence[IOData], **info: Any) -> Self:
        length = max(OBSERVED_PIECE, self.fitting_window)
        runs = self._learn_states(
            cut(records, self.lead_in, length, OBSERVED_PIECES * length), None
        )
        if runs is not None and not self.disturbance.with_plant:
            self.put("gain", self.mean.new_tensor(runs.observer_gain(self.mean)))
        return super().trained_on(records, **info)
