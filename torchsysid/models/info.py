"""What a model knows of its own fit, apart from its tensors."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple, Self


class Channels(NamedTuple):
    """The names of a model's signals, in the order that arrays have, and their sample time."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dt: float | None


@dataclass(frozen=True)
class ModelInfo:
    """How a fit went. A field is `None` where it does not apply.

    Attributes:
        missing: The training samples with a missing value.
        spikes: The measurements that were left out as sensor faults.
        downweighted: The samples with an error whose weight ended below one half.
        epochs: Of the last training, which ended at the cut-off `beta` for each output.
        refined: Whether free-run training did better than its start, which is otherwise kept.
        prior: The strength of the regularisation that `refine` used.
        simulated_records: How many records of other models' average run it was also trained on.
        instrument: The model whose run gave IV4's instruments.
        family: The one that `identify` chose, with the error `held_out_rmse` for each output.
        noise: The order of the disturbance model that its search trained with.
        feedback: The inputs that it found to be under feedback.
        averaged: The number of models that it distilled.
        candidates: The table of what it tried.
        stopped: Why its search ended.
        updates: How many times `update` has added new data to it.
        changed: Whether the last of those found the plant changed.
        regressor: What else the regressor's own `info` said.
    """

    missing: int | None = None
    spikes: int | None = None
    downweighted: int | None = None
    epochs: int | None = None
    beta: list[float] | None = None
    refined: bool | None = None
    prior: float | None = None
    simulated_records: int | None = None
    instrument: str | None = None
    family: str | None = None
    held_out_rmse: list[float] | None = None
    noise: int | None = None
    feedback: list[str] | None = None
    averaged: int | None = None
    candidates: list[dict[str, Any]] | None = None
    stopped: str | None = None
    updates: int | None = None
    changed: bool | None = None
    regressor: dict[str, Any] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        """The fields that apply, as the JSON values that `info` shows and files hold."""
        own = {name: value for name, value in asdict(self).items() if value is not None}
        regressor = own.pop("regressor")
        return own | regressor

    def updated(self, entries: Mapping[str, Any]) -> Self:
        """With entries in the form of `as_dict` put in."""
        names = {field.name for field in fields(self)}
        own = {name: value for name, value in entries.items() if name in names}
        others = {name: value for name, value in entries.items() if name not in names}
        return replace(self, **own, regressor=self.regressor | others)


@dataclass(frozen=True)
class Provenance:
    """Where the command line took a model's training data from.

    Attributes:
        reading: The options with which the files were read.
        fingerprints: A digest of each recording, by which a test on training data is noticed.
    """

    reading: dict[str, Any] = field(default_factory=dict)
    fingerprints: list[str] = field(default_factory=list)
