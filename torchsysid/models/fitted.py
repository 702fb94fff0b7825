"""What a dynamic model takes from its training data, and how that is saved."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor

from torchsysid.data.record import IOData, spans
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.disturbance import Disturbance
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.wiring import Wiring
from torchsysid.errors import DataError, NotFittedError
from torchsysid.models.info import Channels, ModelInfo, Provenance
from torchsysid.models.stored_summary import StoredSummary
from torchsysid.support import ranks
from torchsysid.support.module import Snapshot, package_class


class FittedPlant(Plant):
    """The half of `DynamicModel` that holds state.

    Attributes:
        features: With `shifts`, the `Wiring`.
        fit_info: How the fit went. `info` shows it as a dict.
        provenance: Set by the command line.
        summary: What validation needs to know of the training data; filled in on first need.
        recordings: The training data, until then. It is never saved.
    """

    features: Tensor
    shifts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.fit_info, self.provenance = ModelInfo(), Provenance()
        self.disturbance, self.summary = Disturbance(), StoredSummary()
        self.recordings: list[IOData] = []
        self._channels: Channels | None = None
        self._live = 0
        for name in ("mean", "std", "features", "shifts"):
            self.put(name, torch.zeros(0, dtype=torch.float64))
        self.register_state_dict_post_hook(_attach_recordings)

    @property
    def fitted(self) -> bool:
        """Whether it has taken its channels from some data."""
        return self._channels is not None

    def require_fitted(self) -> Channels:
        """Its channels; an error if it has none yet."""
        if self._channels is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return self._channels

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.require_fitted().inputs

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.require_fitted().outputs

    @property
    def dt(self) -> float | None:
        return self.require_fitted().dt

    @property
    def info(self) -> dict[str, Any]:
        """How the fit went, and how many samples it left out: a copy of `fit_info`, as a dict."""
        self.require_fitted()
        return self.fit_info.as_dict()

    def note(self, **entries: Any) -> None:
        """Set fields of `fit_info`."""
        self.fit_info = replace(self.fit_info, **entries)

    def wiring(self) -> Wiring:
        n_u, n_y = self.n_u, self.n_y
        features, shifts = self.features.numpy(force=True), self.shifts.numpy(force=True)
        hidden_states = self._live - len(self.outputs_in_state)
        return Wiring(features, shifts, self._live, n_u, n_y, hidden_states + n_y)

    @property
    def outputs_in_state(self) -> list[int]:
        """If the live states are past outputs, the output that each one holds."""
        return []

    def trained_on(self, records: Sequence[IOData], **info: Any) -> Self:
        """Note that the parameters have just been fitted to `records`."""
        self.summary, self.recordings = StoredSummary(), list(records)
        self.note(**info)
        return self

    def _bind(self, records: Sequence[IOData], wiring: Wiring) -> None:
        """Take the channels and their statistics from the training data."""
        first = records[0]
        found = set(ranks.each((first.input_names, first.output_names)))
        if len(found) > 1:
            raise DataError(f"All ranks must hold the same channels in one order, got {found}.")
        for channel, name in enumerate(first.output_names):
            absent = all(_all_missing(record.y[:, channel]) for record in records)
            if all(ranks.each(absent)):
                raise DataError(f"Every sample of the output {name!r} is missing.")
        sides = [Scaling.of([getattr(r, side) for r in records], pooled=True) for side in "yu"]
        self.put("mean", torch.cat([side.shift for side in sides]))
        self.put("std", torch.cat([side.scale for side in sides]))
        self._wire(wiring)
        self.disturbance = Disturbance().to(first.y.device)
        dt = next((record.dt for record in records if record.dt), None)
        self._channels = Channels(first.input_names, first.output_names, dt)
        self.fit_info, self.provenance = ModelInfo(), Provenance()

    def _wire(self, wiring: Wiring) -> None:
        self.put("features", torch.from_numpy(wiring.features).to(self.mean.device))
        self.put("shifts", torch.from_numpy(wiring.shifts).to(self.mean.device))
        self._live = wiring.live

    @contextmanager
    def _unchanged_on_failure(self) -> Iterator[None]:
        """Put the previous fit back if this one fails."""
        before = Snapshot(self)
        try:
            yield
        except BaseException:
            before.restore()
            raise

    def export_facts(self) -> dict[str, Any]:
        if self._channels is None:
            return {}
        own = {"live": self._live, "info": self.info, "provenance": asdict(self.provenance)}
        return self._channels._asdict() | own

    def import_facts(self, facts: dict[str, Any]) -> None:
        self._channels = None
        if facts:
            self._channels = Channels(tuple(facts["inputs"]), tuple(facts["outputs"]), facts["dt"])
        self._live, info = facts.get("live", 0), dict(facts.get("info", {}))
        in_format_1 = {key: info.pop(key) for key in ("reading", "fingerprints") if key in info}
        self.provenance = Provenance(**facts.get("provenance", in_format_1))
        self.fit_info = ModelInfo().updated(info)

    def structure(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        return {"class": package_class(self)}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, *args)
        if prefix + "_extra_state" in state:
            if prefix + "disturbance._extra_state" not in state:  # format 1 has no such model
                state.update(Disturbance().state_dict(prefix=prefix + "disturbance."))
            metadata = args[0]
            self.recordings = list(metadata.get("recordings", ()))


class _UnsavedRecordings(list[IOData]):
    """Recordings that go with a `state_dict` and its copies, but are empty once pickled."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, ()  # which `torch.load` accepts with `weights_only=True`


def _attach_recordings(model: FittedPlant, state: Any, prefix: str, metadata: Any) -> None:
    """Let a model that loads `state` make the summary, if `model` has not needed it yet."""
    if model.summary.problems is None:
        metadata["recordings"] = _UnsavedRecordings(model.recordings)


def _all_missing(signal: Tensor) -> bool:
    return all(signal[span].isnan().all() for span in spans(len(signal)))
