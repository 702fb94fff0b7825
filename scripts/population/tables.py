"""The results of many draws, as Markdown tables."""

import numpy as np
from draws import EXPERIMENTS
from scipy.stats import gmean

WRONG, ACCURATE = (
    0.25,
    0.03,
)  # true errors: above one nothing may hold up, below the other all should
LEAST_REFERENCE = 1e-4  # a run that rests on a limit can be fitted with no error at all
PREDICTS_WELL = 1.05  # times the one-step error of an ARX model, and the error of its own free run
CHANGED = 1.25  # the ratio of two true errors from which a draw counts as better or worse


def line(result):
    """One draw."""
    return (
        "{seed:>6} {plant:<15} {experiment:<22} error {error:<8.3g} reference {reference:<8.2g} "
        "{grade:<8} {seconds:3.0f} s  {model}"
    ).format(**result)


def summary(results):
    """A row for each kind of experiment, and one for all."""
    headings = [
        "Experiment",
        "Draws",
        "True error",
        "Worst",
        "Over the reference",
        "Worst",
        "Wrong, yet holds up",
        "Accurate, yet doubted",
        "In the 90% band",
        "Predicts well",
        "CPU seconds",
    ]
    rows = [[name, len(group), *_scores(group)] for name, group in _by_experiment(results)]
    sound = [result for result in results if not result["has_spikes"]]
    removed, samples = (sum(result[key] for result in sound) for key in ("removed", "samples"))
    approved = [result["error"] for result in results if result["grade"] == "good"]
    louder = [result["louder"] for result in results if "louder" in result] or [np.nan]
    return (
        f"{_markdown(headings, rows)}\n\n"
        f"The true error on smooth plants beyond the training range: {gmean(louder):.3g}\n"
        f"The largest true error that holds up: {max(approved, default=np.nan):.3g}\n"
        f"Real samples removed as spikes: {removed:,} of {samples:,}"
    )


def comparison(results, baseline):
    """The same draws under two versions, as ratios to the baseline."""
    ratios = [
        result | {key: result[key] / other[key] for key in ("error", "seconds")}
        for result, other in zip(results, baseline, strict=True)
    ]
    rows = []
    for name, group in _by_experiment(ratios):
        errors, seconds = _column(group, "error"), _column(group, "seconds")
        counts = (errors < 1 / CHANGED).sum(), (errors > CHANGED).sum()
        rows.append([name, gmean(errors), errors.max(), *counts, np.median(seconds)])
    headings = ["Experiment", "Error ratio", "Worst", "Better", "Worse", "Time ratio"]
    changed = [
        f"{line(result)}\n{line(other)}  (baseline)"
        for result, other in zip(results, baseline, strict=True)
        if not 1 / CHANGED <= result["error"] / other["error"] <= CHANGED
    ]
    return "\n".join([*changed, "", _markdown(headings, rows)])


def _scores(group):
    errors = _column(group, "error")
    relative = errors / np.fmax(_column(group, "reference"), LEAST_REFERENCE)
    holds_up = _column(group, "grade") == "good"
    wrong = errors > WRONG
    accurate = (errors < ACCURATE) & _column(group, "test_in_range")
    coverage = np.ma.masked_invalid(_column(group, "coverage")).mean()
    return [
        *(gmean(errors), errors.max(), gmean(relative), relative.max()),
        f"{(wrong & holds_up).sum()} of {wrong.sum()}",
        f"{(accurate & ~holds_up).sum()} of {accurate.sum()}",
        "-" if coverage is np.ma.masked else f"{coverage:.0%}",
        f"{(_column(group, 'one_step') <= PREDICTS_WELL).sum()} of {len(group)}",
        np.median(_column(group, "seconds")),
    ]


def _by_experiment(results):
    for experiment in EXPERIMENTS:
        group = [result for result in results if result["experiment"] == experiment.name]
        if group:
            yield experiment.name, group
    yield "all", results


def _column(results, key):
    return np.array([result[key] for result in results])


def _markdown(headings, rows):
    cells = [[f"{v:.3g}" if isinstance(v, float) else str(v) for v in row] for row in rows]
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *cells]
    )
