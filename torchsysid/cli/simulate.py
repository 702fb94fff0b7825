"""`torchsysid simulate`: a saved model's free run on a file's inputs."""

from argparse import Namespace
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchsysid.cli.messages import complain, note
from torchsysid.cli.results import reserved, write_csv
from torchsysid.cli.sources import files_behind, open_model, read_for
from torchsysid.data.marks import without_marks
from torchsysid.data.record import IOData
from torchsysid.errors import DataError, NoSteadyStateError, SettingError, SolverError
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array, require_count
from torchsysid.validation.runs import default_warmup
from torchsysid.validation.summary import summary_of
from torchsysid.validation.uncertainty import NO_FREE_RUN, bands


@torch.no_grad()
def run(arguments: Namespace) -> None:
    """Write a row for each sample. Those that start a run, or lack an input, are left empty."""
    out, level, steps = arguments.out, arguments.band, arguments.steps
    if out and out.suffix.lower() not in (".csv", ".txt", ".dat", ""):
        raise SettingError(f"simulate writes CSV, so {out} should end in .csv.")
    sources = [*arguments.files, *files_behind(arguments.model)]
    with reserved([out] if out else [], arguments.overwrite, sources):
        model = open_model(arguments.model, arguments.device)
        if model.disturbance.unstable:
            _refuse_or_warn_if_unstable(level)
        if bool(model.n_u) == (steps is not None):
            raise SettingError("--steps is for a model without inputs, which also needs it.")
        require_count("--steps", steps)
        require_count("--warmup", arguments.warmup, least=model.warmup)
        data = read_for(model, arguments.files, arguments, need_outputs=not model.n_u)
        if model.despike if arguments.despike is None else arguments.despike:
            data = without_marks(data)
        outputs = model.output_names
        bounds = [f"{name} {side}" for side in ("lower", "upper") for name in outputs if level]
        sample, time, *bounds = _set_apart(["sample", "time", *bounds], outputs)
        names = [*outputs, *bounds]
        if steps:
            samples, y = np.arange(steps) + len(data), _outputs(model, None, data.y, level, steps)
        else:
            samples, y = np.arange(len(data)), np.full((len(data), len(names)), np.nan)
            for start, n, stop in _runs(model, data, arguments.warmup):
                y0 = data.y[start : start + n] if n else None
                y[start + n : stop] = _outputs(model, data.u[start:stop], y0, level)
            _warn_if_unfamiliar(model, data)
        dt = model.dt or data.dt
        times = [(time, np.char.mod("%.12g", samples * dt))] if dt else []
        write_csv(out, [(sample, samples), *times, *zip(names, y.T, strict=True)])


def _refuse_or_warn_if_unstable(level: float | None) -> None:
    if level:
        raise SettingError(f"--band cannot be used with this model. {NO_FREE_RUN}")
    advice = "Only the first samples of this run mean anything; validate judges it by prediction."
    complain("warning", f"{NO_FREE_RUN} {advice}")


def _set_apart(names: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """Names for the added columns. An output keeps its name, and the other column gains a `_`."""
    distinct: list[str] = []
    for name in names:
        while name in outputs or name in distinct:
            name += "_"
        distinct.append(name)
    return distinct


def _outputs(
    model: DynamicModel, u: Tensor | None, y0: Tensor | None, level: float, steps: int | None = None
) -> np.ndarray:
    """The free run and, for a `level`, the lower and upper bounds beside it."""
    try:
        if level:
            return as_array(torch.cat(bands(model, u, y0, level, steps=steps), 1))
        return as_array(model.simulate(u, y0, steps=steps))
    except NoSteadyStateError as error:
        raise SolverError(f"{error.cause} Give the file the first measured outputs.") from None


def _warn_if_unfamiliar(model: DynamicModel, data: IOData) -> None:
    region = summary_of(model).region
    if region and (count := region.excess(as_array(data.u)).any(1).sum()):
        where = f"{count:,} of {len(data):,} samples"
        complain("warning", f"The input leaves the region of the training data in {where}.")


def _runs(model: DynamicModel, data: IOData, warmup: int | None) -> Iterator[tuple[int, int, int]]:
    """Each run's first sample, the number of measured outputs that start it, and its end."""
    warmup, starts = default_warmup(model, [data]) if warmup is None else warmup, []
    for stretch in data.stretches():
        measured = (~data.y[stretch].isnan()).any(1).nonzero()[:, 0].tolist()
        first, span = (measured[0], measured[-1] - measured[0] + 1) if measured else (0, 0)
        n = max(min(warmup, span), model.warmup) if measured else 0
        if stretch.start + first + n < stretch.stop:
            starts.append(n)
            yield stretch.start + first, n, stretch.stop
    if not starts:
        raise DataError(f"No sample with all inputs is left after a warmup of {warmup}.")
    if len(starts) > 1:
        complain("warning", f"Inputs are missing, so there are {len(starts)} separate runs.")
    if any(starts):
        note(f"Started from up to {max(starts)} measured samples, whose rows are left empty")
    if model.warmup and not all(starts):
        note("Started from the steady state at the first input, for want of measured outputs")
