"""A report's plots over frequency: the Bode plot's gain and phase, and the error's spectrum."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchsysid.validation.bode import Bode, ModelResponse, stands_out
from torchsysid.validation.drawing import LINEAR, MEASURED, MODEL, PREDICTED, index_of, label_axes
from torchsysid.validation.frf import FrequencyResponse, frequency_unit
from torchsysid.validation.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STANDARD_ERRORS = 2  # on each side of a measurement, which holds the truth about 98% of the time
FREQUENCY_BINS = 200  # on the logarithmic axis; each is drawn by its least and greatest value
FEW_LINES = 60  # up to which each measured frequency gets a dot
GAIN_RANGE, GAIN_MARGIN = 90, 4  # dB: the most that a plot spans, and the room around its curves
ABOVE_MEASURED = 20  # dB over the measurement's peak, up to which a model's gain is shown
HIGHEST_PHASE = 135  # degrees; the phase wraps here, as plants dwell at the multiples of 90
NARROW, WIDE = 4, 100  # ratios of highest to lowest frequency: a linear axis, and ticks by decade


class BodePart(NamedTuple):
    """Gain or phase: how to draw a complex response, and its band of a given radius."""

    unit: str
    curve: Callable[[np.ndarray], np.ndarray]
    band: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def _decibels(response: np.ndarray) -> np.ndarray:
    size = np.abs(response)
    return 20 * np.log10(np.where((size > 0) & (size < np.inf), size, np.nan))


def _gain_band(response: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _decibels(np.abs(response) - radius), _decibels(np.abs(response) + radius)


def _degrees(response: np.ndarray) -> np.ndarray:
    degrees = np.angle(np.where(response == 0, np.nan, response), deg=True)
    return np.where(degrees > HIGHEST_PHASE, degrees - 360, degrees)


def _phase_band(response: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    reach = np.degrees(np.arcsin(radius / np.abs(response)))
    return _degrees(response) - reach, _degrees(response) + reach


GAIN = BodePart("gain (dB)", _decibels, _gain_band)
PHASE = BodePart("phase (°)", _degrees, _phase_band)


def bode_gain(ax: "Axes", report: Results, output: int | str = 0, input: int | str = 0) -> None:
    """The gain from an input to an output: measured with its uncertainty, and the model's."""
    _bode(ax, report, GAIN, index_of(report.outputs, output), index_of(report.inputs, input))


def bode_phase(ax: "Axes", report: Results, output: int | str = 0, input: int | str = 0) -> None:
    """The phase of the same, between -225° and 135°."""
    _bode(ax, report, PHASE, index_of(report.outputs, output), index_of(report.inputs, input))


def _bode(ax: "Axes", report: Results, part: BodePart, o: int, i: int) -> None:
    bode, model = report.bode, report.model_response
    if bode is None or model is None:
        return
    draw_measured(ax, bode, part, o, i)
    if model.simulated is not None:
        draw_estimate(ax, model.simulated, part, o, i, color=PREDICTED, label="free run")
    label = "model" if report.linear else "model, linearised"
    draw_linearized(ax, model, part, o, i, color=MODEL, label=label)
    finish_bode(ax, report, bode, part, o, i)


def draw_measured(ax: "Axes", bode: Bode, part: BodePart, o: int, i: int) -> None:
    """The measured response with its band, where that band does not reach zero."""
    if bode.measured is None:
        return
    frequencies, response, radius = _visible(bode.measured, o, i)
    draw_estimate(ax, bode.measured, part, o, i, color=MEASURED, label="measured")
    low, high = part.band(response, radius)
    style: dict[str, Any] = {"color": MEASURED, "alpha": 0.3}
    label = f"± {STANDARD_ERRORS} standard errors"
    if len(frequencies) <= FEW_LINES:
        ax.vlines(frequencies, low, high, lw=2.5, label=label, **style)
    else:
        at, _, low, high = _broken(part, frequencies, part.curve(response), low, high)
        ax.fill_between(at, low, high, lw=0, label=label, **style)


def draw_estimate(
    ax: "Axes", estimate: FrequencyResponse, part: BodePart, o: int, i: int, **style: Any
) -> None:
    """A response that was measured from signals."""
    frequencies, response, _ = _visible(estimate, o, i)
    if len(frequencies) <= FEW_LINES:
        ax.plot(frequencies, part.curve(response), ".", ms=4, **style)
    else:
        ax.plot(*_broken(part, frequencies, part.curve(response)), lw=0.8, **style)


def draw_linearized(
    ax: "Axes", model: ModelResponse, part: BodePart, o: int, i: int, **style: Any
) -> None:
    """The response of the model's linearisation, if it has one."""
    if model.linearized is not None:
        curve = part.curve(model.linearized[:, o, i])
        ax.plot(*_broken(part, model.frequencies, curve), lw=1, alpha=0.9, **style)


def finish_bode(ax: "Axes", report: Results, bode: Bode, part: BodePart, o: int, i: int) -> None:
    """The limits and labels, once the curves are drawn."""
    _frequency_axis(ax, *bode.band)
    label_axes(ax, _frequency_label(report), part.unit)
    if part is PHASE:
        ax.set(ylim=(HIGHEST_PHASE - 360, HIGHEST_PHASE), yticks=(-180, -90, 0, 90))
        return
    title = f"{report.inputs[i]} → {report.outputs[o]}"
    ax.set_title(title, y=1, pad=2, fontsize="medium", parse_math=False, usetex=False)
    _gain_axis(ax, bode, o, i)


def _gain_axis(ax: "Axes", bode: Bode, o: int, i: int) -> None:
    """Around the curves, except that an undamped mode must not push the measurement out of view."""
    low, high = bode.band
    hz, gains = np.concatenate([np.zeros((0, 2)), *(line.get_xydata() for line in ax.lines)]).T
    gains = gains[(low <= hz) & (hz <= high) & ~np.isnan(gains)]
    if not len(gains):
        return
    top = gains.max()
    if bode.measured is not None:
        peak = np.fmax.reduce(_decibels(_visible(bode.measured, o, i)[1]))
        top = np.fmin(top, peak + ABOVE_MEASURED)
    bottom = np.clip(gains.min(), top - GAIN_RANGE, top)
    ax.set_ylim(bottom - GAIN_MARGIN, top + GAIN_MARGIN)


def error_spectrum(ax: "Axes", report: Results, output: int | str = 0) -> None:
    """The power spectral density of an output, of the run's error and of the linear model's."""
    o, spectrum = index_of(report.outputs, output), report.error_spectrum
    if spectrum is None:
        return
    at = spectrum.frequencies
    draw_density(ax, at, spectrum.output[:, o], color=MEASURED, label="measured")
    draw_density(ax, at, spectrum.linear_error[:, o], color=LINEAR, label="linear model's error")
    draw_density(ax, at, spectrum.error[:, o], color=MODEL, label="error")
    finish_density(ax, report, at, o)


def draw_density(ax: "Axes", frequencies: np.ndarray, density: np.ndarray, **style: Any) -> None:
    """A power spectral density in dB, unless there is none."""
    if not np.isnan(density).all():
        kept = _thinned(frequencies, density)
        ax.plot(frequencies[kept], _decibels(np.sqrt(density[kept])), lw=0.8, **style)


def finish_density(ax: "Axes", report: Results, frequencies: np.ndarray, o: int) -> None:
    """The limits and labels, once the densities are drawn."""
    _frequency_axis(ax, frequencies[0], frequencies[-1])
    label_axes(ax, _frequency_label(report), f"{report.outputs[o]} (dB)")


def _visible(
    estimate: FrequencyResponse, o: int, i: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The thinned frequencies, the response with NaN where it could be zero, and its radius."""
    frequencies = estimate.frequencies.numpy()
    visible = stands_out(estimate, STANDARD_ERRORS)[:, o, i]
    response = np.where(visible, estimate.response[:, o, i].numpy(), np.nan)
    radius = STANDARD_ERRORS * estimate.standard_error[:, o, i].numpy()
    kept = _thinned(frequencies, np.abs(response))
    return frequencies[kept], response[kept], radius[kept]


def _thinned(frequencies: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The positions of each bin's least and greatest value, or of one NaN if it has no other."""
    if len(values) <= 2 * FREQUENCY_BINS:
        return np.arange(len(values))
    edges = np.geomspace(frequencies[0], frequencies[-1], FREQUENCY_BINS, endpoint=False)
    bins = np.searchsorted(edges, frequencies, "right")
    firsts = np.unique(bins, return_index=True)[1]
    return np.union1d(*(np.lexsort((sign * values, bins))[firsts] for sign in (1, -1)))


def _broken(
    part: BodePart, frequencies: np.ndarray, curve: np.ndarray, *others: np.ndarray
) -> list[np.ndarray]:
    """The arrays with a NaN wherever a phase `curve` wraps around, so that no line is drawn."""
    if part is not PHASE:
        return [frequencies, curve, *others]
    wraps = np.flatnonzero(np.abs(np.diff(curve)) > 180) + 1
    return [np.insert(values, wraps, np.nan) for values in (frequencies, curve, *others)]


def _frequency_label(report: Results) -> str:
    return f"frequency ({frequency_unit(report.dt)})"


def _frequency_axis(ax: "Axes", low: float, high: float) -> None:
    from matplotlib.ticker import LogLocator, NullLocator

    if high > NARROW * low:
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(subs=(1,) if high > WIDE * low else (1, 2, 5)))
        ax.xaxis.set_minor_locator(NullLocator())
        ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xlim(low, high)
