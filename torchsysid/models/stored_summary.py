"""The place in a model for the summary of its training data, which `validation` fills and reads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchsysid.support.module import FittedModule


class StoredSummary(FittedModule):
    """Named groups of arrays, as buffers, so that they are saved and moved with the model.

    Attributes:
        problems: Why each part that is absent could not be made; `None` until all were tried.
        baseline: The settings of the linear model whose state is the group `"baseline"`.
        experiment: What the training data could show, as JSON values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.problems: dict[str, str] | None = None
        self.baseline: dict[str, Any] | None = None
        self.experiment: Any = None
        self._float64: list[str] = []  # these are kept as integers, which `float()` leaves alone

    def export_facts(self) -> dict[str, Any]:
        facts = {
            "problems": self.problems,
            "baseline": self.baseline,
            "experiment": self.experiment,
            "wide": self._float64 or None,
        }
        return {name: value for name, value in facts.items() if value is not None}

    def import_facts(self, facts: dict[str, Any]) -> None:
        self.problems, self.experiment = facts.get("problems"), facts.get("experiment")
        self.baseline, self._float64 = facts.get("baseline"), facts.get("wide", [])
        if "lags" in facts:  # in format 1, the baseline is always an ARX model
            affine = {"class": "RBFN", "n_centers": 0, "epochs": 0}
            self.baseline = {"class": "NARX", "regressor": affine, "lags": facts["lags"]}

    def keep(self, group: str, entries: Mapping[str, Any], device: torch.device) -> None:
        """Store a group of arrays."""
        for key, entry in entries.items():
            name, value = f"{group}/{key.replace('.', '/')}", torch.as_tensor(entry)
            if value.dtype == torch.float64:
                self._float64.append(name)
                value = value.view(torch.int64)
            self.put(name, value.to(device))

    def kept(self, group: str) -> dict[str, Tensor]:
        """The inverse of `keep`, on the CPU; empty if there is no such group."""
        entries = {}
        for name, value in self.named_buffers():
            owner, *path = name.split("/")
            if owner == group:
                dtype = torch.float64 if name in self._float64 else value.dtype
                entries[".".join(path)] = value.cpu().view(dtype)
        return entries
