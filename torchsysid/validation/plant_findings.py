"""Findings on the plant apart from its disturbances: its own error, and its changes."""

from collections.abc import Iterator

import numpy as np

from torchsysid.validation.findings import BAD, CAUTION, GOOD, NOTE, Finding, grouped
from torchsysid.validation.plant_error import PlantError
from torchsysid.validation.results import Results
from torchsysid.validation.uncertainty import NO_FREE_RUN

# Over the size of the plant's response.
SMALL = 0.17  # an own error that holds up; it is estimated on the high side
LARGE = 0.5  # a misfit that is not to be relied on, or noise that could hide one
NOTABLE = 2.0  # times its innovation, from which a disturbance is more than noise
MODEST = 0.25  # a disturbance too small to hide a wrong plant
QUICKER = 3.0  # times the plant, from which a disturbance model may stand for missed dynamics
SLIGHT = 0.05  # of an output's spread; a smaller change costs a model little
SAME_GAIN = 0.03  # a change of gain that is not worth naming


def holds(error: PlantError) -> bool:
    """Whether the plant's response on this output is shown to be right."""
    return error.total <= SMALL and error.noise <= LARGE


def may_stand_for_dynamics(report: Results) -> bool:
    """Whether a disturbance is large, coloured, and much quicker than the plant."""
    radius = report.behaviour.radius
    if not 0 < radius < 1:
        return False
    return any(
        each.testing / each.innovation > max(NOTABLE, MODEST / error.noise)
        and QUICKER * each.time_constant < -1 / np.log(radius)
        for each, error in zip(report.disturbances, report.plant_errors, strict=False)
        if each.innovation and error.noise
    )


def own_error(report: Results, error: PlantError) -> tuple[Finding, str]:
    """The finding on one output, and what takes the place of its `{}`."""
    entry = f"{error.output} (own error up to about {max(error.total, 0.01):.0%})"
    if np.isnan(error.total):
        text = "This data shows too little of {} to tell the plant from its disturbance."
        return Finding(CAUTION, text), error.output
    if np.isinf(error.total):
        return Finding(CAUTION, "The inputs do not move {} here, so it tests little."), error.output
    if holds(error):
        how = "Judged by its predictions" if report.unstable else "Apart from the disturbance"
        return Finding(GOOD, f"{how}, the model follows {{}} closely."), entry
    if error.misfit > LARGE:
        return Finding(BAD, "The model may miss much of how {} responds to the inputs."), entry
    if error.total <= SMALL:
        text = "Most of {} looks like random noise, which can hide a large error of the model."
        return Finding(CAUTION, text), error.output
    if error.uncertainty > error.misfit:
        text = (
            "The disturbance in training has left the response of {} uncertain. A longer record, "
            "or larger moves of the inputs, would settle it."
        )
        return Finding(CAUTION, text), entry
    text = "The response of {} is only roughly confirmed: its error may be more than a disturbance."
    return Finding(CAUTION, text), entry


def disturbance_findings(report: Results) -> Iterator[Finding]:
    """Why there is no free run, or why it leaves so much."""
    if report.unstable:
        text = f"There is no free run and no band. {NO_FREE_RUN} So it is judged by prediction."
        yield Finding(NOTE, text)
    elif not report.diverged:
        text = "The free run leaves out the disturbance model, which gives {}."
        for_each = [
            (
                Finding(NOTE, text),
                f"{each.output} an RMS of {each.testing:.3g} with a time constant of about "
                f"{float(f'{each.time_constant:.2g}'):,g} samples",
            )
            for each in report.disturbances
            if each.testing > NOTABLE * each.innovation
        ]
        yield from grouped(for_each)


def change_findings(report: Results) -> Iterator[Finding]:
    """Whether the plant has changed, and from about where."""
    for_each = []
    for change in report.changes or []:
        since = f"from about sample {change.sample:,}"
        if len(report.run.starts) > 1:
            since += f" of record {change.record}"
        if change.record == change.sample == 0:
            since = "from the start of this data"
        if abs(change.gain - 1) > SAME_GAIN and not report.unstable:
            since += f", gain × {change.gain:.2f}"
        text = (
            "The plant has changed since training, in {}. If the change is there to stay, "
            "tsi.update (torchsysid update) follows it."
        )
        grade = NOTE if change.size < SLIGHT and not report.unstable else CAUTION
        for_each.append((Finding(grade, text), f"{change.output} ({since})"))
    return grouped(for_each)
