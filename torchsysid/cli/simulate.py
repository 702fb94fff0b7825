"""`torchsysid simulate`: a saved model's free run on a file's inputs."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import torch

from torchsysid.cli.messages import complain, note
from torchsysid.cli.results import reserved, write_csv
from torchsysid.cli.sources import open_model, read_for
from torchsysid.data.record import IOData
from torchsysid.dynamics.model import DynamicModel
from torchsysid.errors import DataError, SettingError, SolverError
from torchsysid.support.checks import require_count
from torchsysid.validation.runs import default_warmup
from torchsysid.validation.uncertainty import bands


@torch.no_grad()
def run(arguments: Namespace) -> None:
    """Write a row for each sample. Those that start a run, or lack an input, are left empty."""
    out, level, steps = arguments.out, arguments.band, arguments.steps
    if out and out.suffix.lower() not in (".csv", ".txt", ".dat", ""):
        raise SettingError(f"simulate writes CSV, so {out} should end in .csv.")
    with reserved([out] if out else [], arguments.overwrite):
        model = open_model(arguments.model, arguments.device)
        if bool(model.n_u) == (steps is not None):
            raise SettingError("--steps is for a model without inputs, which also needs it.")
        require_count("--steps", steps)
        require_count("--warmup", arguments.warmup, least=model.warmup)
        data = read_for(model, arguments.file, arguments, need_outputs=not model.n_u)

        def outputs(u: torch.Tensor | None, y0: torch.Tensor | None) -> torch.Tensor:
            if level:
                return torch.cat(bands(model, u, y0, level, steps=steps), 1).cpu()
            return model.simulate(u, y0, steps=steps).cpu()

        kinds = ("", " lower", " upper") if level else ("",)
        names = [name + kind for kind in kinds for name in model.output_names]
        if steps:
            samples, y = torch.arange(steps) + len(data), outputs(None, data.y)
        else:
            samples, y = (
                torch.arange(len(data)),
                data.y.new_full((len(data), len(names)), torch.nan),
            )
            for start, n, stop in _runs(model, data, arguments.warmup):
                try:
                    y0 = data.y[start : start + n] if n else None
                    y[start + n : stop] = outputs(data.u[start:stop], y0)
                except SolverError as error:
                    if n or "y0=" not in str(error):
                        raise
                    hint = "Give the file the first measured outputs, to start from."
                    raise SolverError(f"{str(error).partition(' Pass ')[0]} {hint}") from None
        dt = model.dt or data.dt
        time = [("time", np.char.mod("%.12g", samples.numpy() * dt))] if dt else []
        write_csv(out, [("sample", samples), *time, *zip(names, y.T, strict=True)])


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
