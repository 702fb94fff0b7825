"""A report's findings in plain words."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchsysid.validation.evidence import FREE_RUN, LEVEL, ONE_STEP, SCREENED, Residuals, Score

if TYPE_CHECKING:
    from torchsysid.validation.report import Report

GOOD, NOTE, CAUTION, BAD = "good", "note", "caution", "bad"
EXACT, CLOSE, POOR = 99.9, 90, 50  # fits, in percent
ALIKE = 1.1  # the ratio within which two errors count as the same
SHORT = 100  # scored samples


class Finding(NamedTuple):
    """A sentence, and whether it is `"good"`, a `"note"`, a `"caution"` or `"bad"`."""

    grade: str
    text: str


def judge(report: "Report") -> list[Finding]:
    """The overall verdict, then the findings behind it."""
    checks = (_accuracy, _comparison, _residuals, _coverage, _data, _stability)
    findings = [finding for check in checks for finding in check(report)]
    findings.sort(key=lambda finding: (BAD, CAUTION, GOOD, NOTE).index(finding.grade))
    grades = {finding.grade for finding in findings}
    if BAD in grades:
        overall = Finding(BAD, "Do not rely on this model.")
    elif CAUTION in grades:
        overall = Finding(CAUTION, "Use this model with care: see the cautions.")
    else:
        overall = Finding(GOOD, "The model holds up on this data, and for inputs like it.")
    return [overall, *findings]


def _decisive(report: "Report") -> list[Score]:
    """The scores that count: of the free run, unless there is no input to drive one."""
    kind = (SCREENED if report.outliers else FREE_RUN) if report.inputs else ONE_STEP
    return [score for score in report.scores if score.kind == kind]


def _accuracy(report: "Report") -> Iterator[Finding]:
    if report.diverged:
        record, sample = report.diverged
        where = f"sample {sample}" + f" of record {record}" * (len(report.run.starts) > 1)
        yield Finding(BAD, f"The free run diverges at {where}: the model is unstable there.")
        return
    how = "In free run" if report.inputs else "One step ahead"
    for_each = []
    for score, tests in zip(_decisive(report), report.residuals, strict=True):
        entry = f"{score.output} (fit {score.bfr:.1f}%)"
        if np.isnan(score.rmse):
            key, entry = (CAUTION, "Nothing was measured of {}."), score.output
        elif np.isinf(score.nrmse):
            key, entry = (CAUTION, "This data holds {} constant, so it tests little."), score.output
        elif score.bfr >= CLOSE:
            key = GOOD, f"{how} the model follows {{}} closely."
        elif score.bfr > 10 and _only_noise(tests, bool(report.inputs)):
            key = GOOD, f"{how} the model follows {{}}; what it misses looks like random noise."
        elif score.bfr >= POOR:
            key = CAUTION, f"{how} the model follows {{}} only roughly."
        else:
            key = BAD, f"{how} the model misses much of the variation in {{}}."
        for_each.append((Finding(*key), entry))
    yield from _grouped(for_each)


def _only_noise(tests: Residuals, driven: bool) -> bool:
    own = tests.free_run if driven else tests.one_step
    return own is not None and not any(c.significant for c in (own, *tests.inputs.values()))


def _comparison(report: "Report") -> Iterator[Finding]:
    for_each = []
    for score in _decisive(report):
        if not np.isfinite(score.rmse) or np.isnan(score.linear_rmse):
            continue
        if score.rmse * ALIKE < score.linear_rmse:
            finding = Finding(GOOD if score.bfr >= POOR else NOTE, "It beats a linear model on {}.")
        elif score.rmse > ALIKE * score.linear_rmse:
            grade = CAUTION if score.bfr < EXACT else NOTE
            finding = Finding(grade, "It is worse than a linear model on {}.")
        else:
            finding = Finding(NOTE, "A linear model does about as well on {}.")
        figures = f"RMSE {score.rmse:.3g}, linear {score.linear_rmse:.3g}"
        for_each.append((finding, f"{score.output} ({figures})"))
    return _grouped(for_each)


def _residuals(report: "Report") -> Iterator[Finding]:
    for_each = []
    for score, tests in zip(_decisive(report), report.residuals, strict=True):
        own = [test for test in (tests.free_run, tests.one_step) if test]
        if report.diverged or not own:
            continue
        if inputs := [name for name, test in tests.inputs.items() if test.significant]:
            text = (
                "The error in {} is correlated with the input: the model misses part of its "
                "effect, or the data was recorded under feedback."
            )
            finding = Finding(CAUTION if score.bfr < CLOSE else NOTE, text)
            culprits = f" (with {_listed(inputs)})" if len(report.inputs) > 1 else ""
            for_each.append((finding, score.output + culprits))
        elif all(test.significant for test in own):
            text = "The error in {} has a pattern in time: a disturbance, or missing dynamics."
            for_each.append((Finding(NOTE, text), score.output))
        elif score.bfr >= POOR:  # large, slow errors leave the tests too little power to pass
            text = "The residuals of {} pass the correlation tests."
            for_each.append((Finding(GOOD, text), score.output))
    return _grouped(for_each)


def _coverage(report: "Report") -> Iterator[Finding]:
    shares = {k: v for k, v in zip(report.outputs, report.coverage, strict=True) if np.isfinite(v)}
    if not shares or report.diverged:
        return
    low, high = min(shares.values()), max(shares.values())
    held = " to ".join(dict.fromkeys([f"{low:.0%}", f"{high:.0%}"]))
    text = f"The {LEVEL:.0%} band holds {held} of the measurements"
    if report.banded < report.scored:
        text += f" (checked on the first {report.banded:,})"
    if narrow := [name for name, share in shares.items() if share < LEVEL - 0.1]:
        yield Finding(CAUTION, f"{text}: it understates the error in {_listed(narrow)}.")
    elif low > 0.98:
        yield Finding(NOTE, f"{text}: it is wider than it needs to be.")
    else:
        yield Finding(GOOD, text + ".")


def _data(report: "Report") -> Iterator[Finding]:
    if report.scored < SHORT:
        yield Finding(CAUTION, f"Only {report.scored} samples were scored: too few to tell much.")
    if report.excursions:
        share = sum(e.samples for e in report.excursions) / len(report.run.u)
        yield Finding(
            CAUTION if share > 0.01 else NOTE,
            f"The input leaves the region of the training data in "
            f"{_counted(len(report.excursions), 'stretch', 'stretches')} ({share:.1%} of the "
            "samples), where the model is extrapolating.",
        )
    if report.outliers:
        count = _counted(len(report.outliers), "likely sensor spike", "likely sensor spikes")
        yield Finding(NOTE, f"This verdict leaves out {count}.")
    for reason, parts in report.unavailable.items():
        yield Finding(NOTE, f"There is no {_listed(parts, 'or')}. {reason}")


def _stability(report: "Report") -> Iterator[Finding]:
    probed = report.behaviour
    if probed.settles is None:
        yield Finding(NOTE, "The model cannot be differentiated, so its stability is not checked.")
    elif not probed.settles:
        yield Finding(NOTE, "The model has no steady state, as when the plant has an integrator.")
    elif shaky := [curve.input for curve in probed.static if (curve.radius >= 1).any()]:
        yield Finding(
            CAUTION,
            f"The model's steady state is unstable at some constant values of {_listed(shaky)}.",
        )
    elif probed.radius >= 1:
        yield Finding(NOTE, "The model's steady state is unstable, as an oscillator's is.")


def _grouped(for_each: Iterable[tuple[Finding, str]]) -> Iterator[Finding]:
    """One sentence for all the outputs that share a finding; they take the place of its `{}`."""
    groups: dict[Finding, list[str]] = {}
    for finding, output in for_each:
        groups.setdefault(finding, []).append(output)
    return (Finding(grade, text.format(_listed(names))) for (grade, text), names in groups.items())


def _listed(items: Iterable[str], word: str = "and") -> str:
    *others, last = items
    return f"{', '.join(others)} {word} {last}" if others else last


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"
