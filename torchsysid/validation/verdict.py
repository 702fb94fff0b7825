"""A report's findings in plain words."""

from collections.abc import Iterator

import numpy as np

from torchsysid.data.feedback import Feedback
from torchsysid.validation.correlation import LAGS
from torchsysid.validation.evidence import FREE_RUN, LEVEL, ONE_STEP, SCREENED, Residuals, Score
from torchsysid.validation.findings import (
    BAD,
    CAUTION,
    GOOD,
    NOTE,
    Finding,
    counted,
    grouped,
    listed,
)
from torchsysid.validation.plant_findings import (
    change_findings,
    disturbance_findings,
    holds,
    may_stand_for_dynamics,
    own_error,
)
from torchsysid.validation.results import Results

# Fits, in percent.
TIGHT = 95  # what is left is too small to matter, whatever its pattern
STRAIGHT = 92  # with a linear model, on three levels or more, it shows that there is no curve
CLOSE = 85  # the model's own error is at most 15%, even if none of the misfit is noise
DOUBTFUL = 75  # the model would be wrong if what was left out as spikes were real
POOR = 50

ALIKE = 1.1  # the ratio within which two errors count as the same
SHORT = 100  # scored samples
FEW_LEVELS = ("two", "three", "four", "five", "six")  # too few to show the shape of a curve
NO_EFFECT = 0.02  # of the largest step response, under which an input counts as unused
UNFAMILIAR = 0.01  # the share of inputs outside the training region that earns a caution


def judge(report: Results) -> list[Finding]:
    """The overall verdict, then the findings behind it."""
    checks = (
        _feedback,
        change_findings,
        _accuracy,
        disturbance_findings,
        _each_record,
        _spikes,
        _excitation,
        _comparison,
        _residuals,
        _coverage,
        _data,
        _stability,
    )
    findings = [finding for check in checks for finding in check(report)]
    grades = {finding.grade for finding in findings}
    if BAD in grades:
        overall = Finding(BAD, "Do not rely on this model.")
    elif CAUTION in grades:
        overall = Finding(CAUTION, "Use this model with care: see the cautions.")
    else:
        overall = Finding(GOOD, "The model holds up on this data, and for inputs like it.")
    if _fit_proves_nothing(report):
        findings = [finding for finding in findings if finding.grade != GOOD]
    findings.sort(key=lambda finding: (BAD, CAUTION, GOOD, NOTE).index(finding.grade))
    return [overall, *findings]


def _decisive(report: Results) -> list[Score]:
    """The scores that count: of the free run, unless there is none or no input to drive it."""
    if report.unstable or not report.inputs:
        return _of_kind(report, ONE_STEP)
    return _of_kind(report, SCREENED if report.outliers else FREE_RUN)


def _of_kind(report: Results, kind: str) -> list[Score]:
    return [score for score in report.scores if score.kind == kind]


def _disturbance_is_apart(report: Results) -> bool:
    """Whether the plant has a disturbance model that may answer for the effects of feedback."""
    return bool(report.plant_errors) and not may_stand_for_dynamics(report)


def _response_is_shown(report: Results) -> bool:
    """Whether every output's response is right, by the free run or apart from the disturbance."""
    close = all(score.bfr >= CLOSE for score in _decisive(report)) and not report.unstable
    return close or (_disturbance_is_apart(report) and all(map(holds, report.plant_errors)))


def _unbiased_by_feedback(report: Results, loops: list[Feedback]) -> bool:
    """A disturbance model and a test signal remove the bias, unless an input acts at once."""
    at_once = {
        step.input
        for step in report.behaviour.steps
        if (np.abs(step.up[0]) > NO_EFFECT * np.nanmax(np.abs(step.up), 0)).any()
    }
    sound = all(loop.test_signal and loop.input not in at_once for loop in loops)
    return _disturbance_is_apart(report) and sound


def _fit_proves_nothing(report: Results) -> bool:
    return any(loop.certain and not loop.test_signal for loop in report.testing.feedback)


def _feedback(report: Results) -> Iterator[Finding]:
    tested = report.testing.feedback
    trained = tested if report.training is None else report.training.feedback
    # A good fit to data without feedback shows the plant, however the model was found.
    if not tested and _response_is_shown(report):
        if trained:
            names = listed(loop.input for loop in trained)
            yield Finding(NOTE, f"There was feedback on {names} in training, but not in this test.")
    elif alone := [loop.input for loop in trained if loop.certain and not loop.test_signal]:
        yield Finding(
            BAD,
            f"The data was recorded under feedback: nothing but the output moves {listed(alone)}, "
            "as under a controller at a fixed set point. A model of such data can be the "
            "controller's inverse, with a gain of the wrong sign, and still fit. Record again "
            "with a test signal added to the input or the set point.",
        )
    elif (loops := [*trained, *tested]) and _unbiased_by_feedback(report, loops):
        names = listed(dict.fromkeys(loop.input for loop in loops))
        yield Finding(
            NOTE,
            f"The data was recorded under feedback on {names}. With its test signal and the "
            "disturbance model, that does not bias the plant.",
        )
    elif names := listed(dict.fromkeys(f.input for f in (*trained, *tested) if f.certain)):
        yield Finding(
            CAUTION,
            f"The data was recorded under feedback: the output acts on {names}. Disturbances "
            "then bias a model, and its fit says little about its response in open loop. Check "
            "it on data without feedback, or with a larger test signal.",
        )
    elif names := listed(dict.fromkeys(loop.input for loop in (*trained, *tested))):
        yield Finding(
            CAUTION,
            f"A controller's law gives {names} from the output. If the data was recorded under "
            "feedback, the model may be that controller's inverse: then record again with a "
            "test signal. If no controller was on, this does not matter.",
        )


def _accuracy(report: Results) -> Iterator[Finding]:
    if report.diverged:
        record, sample = report.diverged
        where = f" of record {record}" if len(report.run.starts) > 1 else ""
        what = "predictor" if report.unstable else "free run"
        text = f"The {what} diverges at sample {sample}{where}: the model is unstable there."
        yield Finding(BAD, text)
        return
    how = "In free run" if report.inputs else "One step ahead"
    for_each = []
    # Under feedback, or without a free run, a close fit does not show the plant.
    fit_shows_plant = not (report.unstable or report.testing.feedback)
    for o, (score, tests) in enumerate(zip(_decisive(report), report.residuals, strict=True)):
        entry, only_noise = f"{score.output} (fit {score.bfr:.1f}%)", _only_noise(report, tests)
        if np.isnan(score.rmse):
            key, entry = (CAUTION, "Nothing was measured of {}."), score.output
        elif np.isinf(score.nrmse):
            key, entry = (CAUTION, "This data holds {} constant, so it tests little."), score.output
        elif report.plant_errors and not (fit_shows_plant and score.bfr >= CLOSE):
            key, entry = own_error(report, report.plant_errors[o])
        elif score.bfr >= CLOSE:
            key = GOOD, f"{how} the model follows {{}} closely."
        elif only_noise and (score.bfr >= POOR or (score.bfr > 10 and not report.inputs)):
            key = GOOD, f"{how} the model follows {{}}; what it misses looks like random noise."
        elif only_noise and score.bfr > 10:
            text = "Most of {} looks like random noise, which can hide a large error of the model."
            key = CAUTION, text
        elif score.bfr >= POOR:
            key = CAUTION, f"{how} the model follows {{}} only roughly."
        else:
            key = BAD, f"{how} the model misses much of the variation in {{}}."
        for_each.append((Finding(*key), entry))
    yield from grouped(for_each)


def _only_noise(report: Results, tests: Residuals) -> bool:
    own = tests.free_run if report.inputs else tests.one_step
    return own is not None and not any(c.significant for c in (own, *tests.inputs.values()))


def _each_record(report: Results) -> Iterator[Finding]:
    """A record with little variation hardly counts in the scores, and may fail unseen."""
    if report.diverged or not report.inputs or report.plant_errors:
        return
    for o, score in enumerate(_decisive(report)):
        failed = [str(record) for record, output in report.failed_records if output == o]
        if failed and score.bfr >= POOR:
            where = f"record {failed[0]}" if len(failed) == 1 else f"records {listed(failed)}"
            yield Finding(CAUTION, f"In {where} the model misses much of {score.output}.")


def _spikes(report: Results) -> Iterator[Finding]:
    if not report.outliers:
        return
    count = counted(len(report.outliers), "likely sensor spike", "likely sensor spikes")
    errors, rescued = report.run.measured - report.run.simulated, []
    for o, (plain, screened) in enumerate(zip(report.scores, _decisive(report), strict=False)):
        # A plant's own pulses go one way as a rule, so that is when to doubt the screening.
        signs = np.sign(errors[report.run.spikes[:, o], o])
        one_way = abs(np.nansum(signs)) > max(0.9 * len(signs), 2)
        if screened.bfr >= POOR and plain.bfr < (DOUBTFUL if one_way else POOR) and len(signs):
            rescued.append(f"{plain.output} is {plain.bfr:.1f}%")
    if rescued and report.inputs:
        yield Finding(
            CAUTION,
            f"This verdict leaves out {count}. With them, the fit of {listed(rescued)}. If they "
            "are the plant's own pulses, the model misses them: fit it with despike=False "
            "(--no-despike).",
        )
    else:
        yield Finding(NOTE, f"This verdict leaves out {count}.")


def _excitation(report: Results) -> Iterator[Finding]:
    trained = report.training.excitation if report.training else []
    still = [each.input for each in trained if each.levels == 1]
    if still:
        text = f"{listed(still)} never moved in training, so the model cannot know its effect."
        yield Finding(CAUTION, text)
    used, for_each = _inputs_with_effect(report), []
    straight = report.linear and all(score.bfr >= STRAIGHT for score in _decisive(report))
    for each in trained:
        few = 2 <= each.levels < 2 + len(FEW_LEVELS) and not each.switch
        if few and not (straight and each.levels > 2):
            text = (
                f"Only {FEW_LEVELS[each.levels - 2]} levels of {{}} were seen in training, too few "
                "to show a curve: what the model does between them is a guess."
            )
            for_each.append((Finding(CAUTION if each.input in used else NOTE, text), each.input))
    for each in report.testing.excitation:
        if each.levels == 1 and each.input not in still:
            text = "{} never moves in this data, so its effect is not tested."
            for_each.append((Finding(CAUTION if each.input in used else NOTE, text), each.input))
    yield from grouped(for_each)


def _inputs_with_effect(report: Results) -> set[str]:
    steps = report.behaviour.steps
    sizes = np.array([np.abs(np.r_[step.up, step.down]).max(0) for step in steps])
    unused = [(size < NO_EFFECT * sizes.max(0)).all() for size in sizes]
    return {*report.inputs} - {step.input for step, no in zip(steps, unused, strict=True) if no}


def _comparison(report: Results) -> Iterator[Finding]:
    for_each = []
    scores = _decisive(report)
    if report.plant_errors:  # a disturbance dominates the free runs, and chance would rank them
        scores = _of_kind(report, report.scores[-1].kind)  # the longest prediction
    for score in scores:
        if not np.isfinite(score.rmse) or np.isnan(score.linear_rmse):
            continue
        if score.rmse > ALIKE * score.linear_rmse:
            other = "another" if report.linear else "a"
            grade = CAUTION if score.bfr < TIGHT else NOTE
            finding = Finding(grade, f"It is worse than {other} linear model on {{}}.")
        elif report.linear or report.plant_errors or score.bfr < POOR:
            continue
        elif score.rmse * ALIKE < score.linear_rmse:
            finding = Finding(GOOD, "It beats a linear model on {}.")
        else:
            finding = Finding(NOTE, "A linear model does about as well on {}.")
        figures = f"RMSE {score.rmse:.3g}, linear {score.linear_rmse:.3g}"
        if report.plant_errors:
            figures = f"{score.kind} {figures}"
        for_each.append((finding, f"{score.output} ({figures})"))
    return grouped(for_each)


def _residuals(report: Results) -> Iterator[Finding]:
    """What a misfit is made of, where it is large enough to matter."""
    for_each = []
    for o, (score, tests) in enumerate(zip(_decisive(report), report.residuals, strict=True)):
        if report.plant_errors and holds(report.plant_errors[o]):
            continue
        own = [test for test in (tests.free_run, tests.one_step) if test]
        if report.diverged or not own or score.bfr >= TIGHT:
            continue
        traces = [
            name if test.strongest <= LAGS else f"{name} {test.strongest} samples earlier"
            for name, test in tests.inputs.items()
            if test.significant
        ]
        if traces and not report.testing.feedback:  # which correlates even a right model's error
            text = (
                "The error in {} is correlated with the input: the model misses part of its effect."
            )
            grade = CAUTION if score.bfr < CLOSE else NOTE
            for_each.append((Finding(grade, text), f"{score.output} (with {listed(traces)})"))
        elif score.bfr < CLOSE and all(test.significant for test in own):
            text = "The error in {} has a pattern in time: a disturbance, or missing dynamics."
            for_each.append((Finding(NOTE, text), score.output))
    return grouped(for_each)


def _coverage(report: Results) -> Iterator[Finding]:
    if report.diverged:
        return
    text = f"The {LEVEL:.0%} band understates the error in {{}}."
    excused = bool(report.plant_errors)  # one record shows too little of a slow disturbance
    for_each = [
        (
            Finding(CAUTION if score.bfr < CLOSE and not excused else NOTE, text),
            f"{score.output} (it holds {share:.0%} of the measurements)",
        )
        for score, share in zip(_decisive(report), report.coverage, strict=True)
        if share < LEVEL - 0.1
    ]
    yield from grouped(for_each)


def _data(report: Results) -> Iterator[Finding]:
    # The samples of a slow output lie far apart, so that fewer of them tell as much.
    simulated = np.count_nonzero(~np.isnan(report.run.simulated[:, 0]))
    if report.scored < (SHORT if simulated < 3 * SHORT else SHORT / 3):
        yield Finding(CAUTION, f"Only {report.scored} samples were scored: too few to tell much.")
    if report.excursions:
        share = sum(e.samples for e in report.excursions) / len(report.run.u)
        yield Finding(
            CAUTION if share > UNFAMILIAR else NOTE,
            f"The input leaves the region of the training data in "
            f"{counted(len(report.excursions), 'stretch', 'stretches')} ({share:.1%} of the "
            "samples), where the model is extrapolating.",
        )
    for reason, parts in report.unavailable.items():
        yield Finding(NOTE, f"There is no {listed(parts, 'or')}. {reason}")


def _stability(report: Results) -> Iterator[Finding]:
    probed = report.behaviour
    if report.unstable:
        return
    if probed.settles is None:
        yield Finding(NOTE, "The model cannot be differentiated, so its stability is not checked.")
    elif not probed.settles:
        text = "The model has no steady state at the mean input, as when a plant has an integrator."
        yield Finding(NOTE, text)
    elif shaky := [curve.input for curve in probed.static if (curve.radius >= 1).any()]:
        yield Finding(
            CAUTION,
            f"The model's steady state is unstable at some constant values of {listed(shaky)}.",
        )
    elif probed.radius >= 1:
        yield Finding(NOTE, "The model's steady state is unstable, as an oscillator's is.")
