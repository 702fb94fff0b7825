"""The curves of a Bode plot: what the test data shows, and what a model gives."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import numpy as np

from torchsysid.data.record import IOData, Names
from torchsysid.dynamics.operating import Linearization
from torchsysid.errors import DataError, SettingError
from torchsysid.metrics import rms
from torchsysid.validation.evidence import Run
from torchsysid.validation.frf import FrequencyResponse, measure_response

MOST_SAMPLES = 1 << 17  # that are measured, which keeps a page quick
MOST_VALUES = 1 << 20  # likewise, samples × outputs × inputs
CLEAR = 4  # standard errors, from which a response shows that its frequency is excited
MARGIN = 1.25  # the factor by which a plot reaches beyond the excited frequencies
FLAT = 0.2  # the relative change up to which a response counts as flat
FLAT_SHOWN = 5  # the ratio of frequencies drawn of a flat start; more would crowd the modes
MODEL_POINTS = 400  # besides those at the modes
MOST_PAIRS = 12  # of an output and an input on a page, unless there are more outputs


@dataclass(frozen=True, eq=False)
class ModelResponse:
    """A model's curves.

    Attributes:
        linearized: The response of its linearisation at `frequencies`, if it has one.
        simulated: For a nonlinear model, its free run, measured in the same way as the data.
    """

    frequencies: np.ndarray
    linearized: np.ndarray | None
    simulated: FrequencyResponse | None


@dataclass(frozen=True, eq=False)
class Bode:
    """The response that the test data shows, and the part of it that a page draws.

    Attributes:
        measured: `None` if the data cannot give it, and `problem` then says why.
        band: The lowest and highest frequency, between which the measurement is clear. Most of a
            flat start is left out.
        pairs: The outputs and inputs to draw, by position.
    """

    measured: FrequencyResponse | None
    problem: str | None
    band: tuple[float, float]
    pairs: list[tuple[int, int]]

    @classmethod
    def of(cls, run: Run, records: list[IOData]) -> Bode:
        """From a run, and the `records_of` its measurements."""
        measured = problem = None
        try:
            measured = measure_response(records)
        except DataError as error:
            problem = str(error)
        band = _band(measured, len(run.u), records[0].dt or 1.0)
        return cls(measured, problem, band, _pairs(run, measured))

    def beside(self, local: Linearization | None, free_run: list[IOData] | None) -> ModelResponse:
        """The curves that go with this measurement, of a linearisation and of a free run."""
        low, high = self.band
        frequencies, linearized, simulated = np.geomspace(low, high, MODEL_POINTS), None, None
        if local is not None:
            peaks = [mode.frequency for mode in local.modes() if low < mode.frequency < high]
            frequencies = np.union1d(frequencies, peaks)
            linearized = local.frequency_response(frequencies).numpy(force=True)
        if self.measured is not None and free_run is not None:
            with suppress(DataError, SettingError):  # as for a run that diverges
                simulated = measure_response(free_run, self.measured.period or 0)
        return ModelResponse(frequencies, linearized, simulated)


def records_of(
    run: Run, y: np.ndarray, inputs: Names, outputs: Names, dt: float | None
) -> list[IOData]:
    """The run's inputs with `y`: as many whole records as allowed, or the first one's start."""
    signals = IOData(u=run.u, y=y, dt=dt, inputs=inputs, outputs=outputs)
    most = min(MOST_SAMPLES, MOST_VALUES // (len(inputs) * len(outputs)))
    bounds = zip(run.starts, [*run.starts[1:], len(run.u)], strict=True)
    return [signals[start:stop] for start, stop in bounds if stop <= most] or [signals[:most]]


def stands_out(measured: FrequencyResponse, standard_errors: float) -> np.ndarray:
    """Where the response is further from zero than so many standard errors."""
    return (measured.response.abs() > standard_errors * measured.standard_error).numpy()


def _band(measured: FrequencyResponse | None, samples: int, dt: float) -> tuple[float, float]:
    """The lowest and highest frequency of a plot."""
    nyquist = 0.5 / dt
    if measured is not None:
        clear = measured.frequencies.numpy()[stands_out(measured, CLEAR).any((1, 2))]
        if len(clear):
            low = max(clear[0] / MARGIN, _end_of_flat(measured) / FLAT_SHOWN)
            high = min(clear[-1] * MARGIN, nyquist)
            return min(low, high / MARGIN), high
    return nyquist / samples, nyquist


def _end_of_flat(measured: FrequencyResponse) -> float:
    """The first frequency at which some response clearly differs from that at the lowest."""
    response, error = measured.response.numpy(), measured.standard_error.numpy()
    allowed = FLAT * np.abs(response[0]) + CLEAR * (error + error[0])
    flat = (np.abs(response - response[0]) <= allowed).all((1, 2))
    return float(measured.frequencies[flat.argmin()])


def _pairs(run: Run, measured: FrequencyResponse | None) -> list[tuple[int, int]]:
    """All of them if they are few, and otherwise each output with the input that moves it most."""
    n_y, n_u = run.measured.shape[1], run.u.shape[1]
    if n_y * n_u <= MOST_PAIRS:
        return list(product(range(n_y), range(n_u)))
    if measured is None:
        return [(o, o % n_u) for o in range(n_y)]
    gains = np.where(stands_out(measured, CLEAR), measured.response.abs().numpy(), 0)
    effects = rms(gains) * np.nanstd(run.u, 0)
    return list(enumerate(effects.argmax(1).tolist()))
