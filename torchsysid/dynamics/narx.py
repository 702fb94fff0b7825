"""Models whose regressors are past outputs and inputs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsysid.data.gaps import bridged_tensor, slowest_spacing, with_slow_outputs_bridged
from torchsysid.data.lags import Lags, Tap, tap_names
from torchsysid.data.record import IOData, Records, as_records
from torchsysid.data.rows import PREVIEW, LaggedRows, lagged
from torchsysid.data.scaling import Scaling
from torchsysid.data.screening import Screened, screen
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.wiring import Wiring, register
from torchsysid.errors import DataError, NotFittedError, SettingError
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.custom import fit_module, require_shapes
from torchsysid.support import ranks
from torchsysid.support.checks import as_array, as_tensor


class NARX(DynamicModel):
    """`y[k] = regressor(past outputs, past and present inputs)`.

    Args:
        regressor: Any module from `(..., features)` to `(..., outputs)`.
        lags: Which samples are its features.
        scale: Whether the regressor sees standardised channels. With `scale=False`, a regressor
            that is ready to use can be simulated without `fit`.
        despike: Whether sensor spikes and a logger's marks, such as -9999, count as missing.
    """

    channels: Tensor

    def __init__(
        self, regressor: nn.Module, lags: Lags, scale: bool = True, *, despike: bool = True
    ) -> None:
        if not (isinstance(regressor, nn.Module) and isinstance(lags, Lags)):
            raise SettingError(
                f"NARX takes a torch module and a tsi.Lags, got {type(regressor).__name__} and "
                f"{type(lags).__name__}."
            )
        super().__init__(regressor)
        self.lags, self.scale, self.despike = lags, scale, despike
        self.put("channels", self.features)

    @property
    def taps(self) -> list[Tap]:
        """The regressors, in order."""
        return [Tap(*tap) for tap in self._fact("taps")]

    @property
    def regressor_names(self) -> list[str]:
        """Names such as `level[k-1]`, in the order of the regressor's features."""
        return tap_names(self.taps, self.output_names + self.input_names)

    @property
    def warmup(self) -> int:
        return max(lag for _, lag in self.facts["taps"]) if self.facts else self.lags.largest

    @property
    def lead_in(self) -> int:
        return self.warmup

    def fit(
        self,
        data: Records,
        *,
        validation: Records | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        device: Any = None,
    ) -> Self:
        """Fit the regressor to the one-step error of one or several recordings.

        An output that skips most samples has no one-step error. It is interpolated for a first
        fit, which is then trained on the free-run error of the measured samples.

        Args:
            data: The training data.
            validation: Data to score in TensorBoard while an iterative fit runs.
            log_dir: Where an iterative fit writes TensorBoard logs.
            device: Where to fit; by default where the data is.
        """
        with self._fitting():
            screened = self._prepare(data, device)
            records = screened.clean
            options: dict[str, Any] = {}
            if getattr(self.regressor, "trains", True) and log_dir is not None:
                options = {
                    "log_dir": log_dir,
                    "validation": validation and self.rows(validation),
                    "names": self.output_names,
                    "units": self._scalings()[1],
                }
            interpolating = self._lacks_rows(records)
            if interpolating:
                records = [with_slow_outputs_bridged(record) for record in records]
            self._fit(records, **options)
            self.info.update(getattr(self.regressor, "info", {}))
            if interpolating:
                from torchsysid.dynamics.refine import refine  # which builds on this class

                refined = refine(self, screened.clean, log_dir=log_dir, despike=False)
                self.load_state_dict(refined.state_dict())
            screened = screened.reviewed(self.predict)
        return self.trained_on(screened.clean, **screened.counts())

    def _lacks_rows(self, records: list[IOData]) -> bool:
        """Whether an output is so slow that most of its samples have no complete regressor row."""
        spacing = max(ranks.each(max(map(slowest_spacing, records))))
        if spacing == 1 or not self.compilable:
            return False
        rows = self.rows(records)
        complete = sum(ranks.each(len(rows.take(rows.positions(PREVIEW)).X)))
        return complete < min(PREVIEW, rows.total) / spacing / 2

    def _fit(self, records: list[IOData], **options: Any) -> None:
        if isinstance(self.regressor, Regressor):
            self.regressor.fit_rows(self.rows(records), **options)
        else:
            fit_module(self.regressor, self.rows(records), **options)

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Put the previous fit back if this one fails."""
        held = [
            (m, m.facts, dict(m._parameters), dict(m._buffers))
            for m in self.modules()
            if hasattr(m, "put")
        ]
        try:
            yield
        except BaseException:
            for module, *state in held:
                module.facts, module._parameters, module._buffers = state  # type: ignore[assignment]
            raise

    def prepare(self, data: Records, device: Any = None) -> list[IOData]:
        """Take channels and scaling from the data; return it with any spikes marked as missing."""
        return self._prepare(data, device).clean

    def _prepare(self, data: Records, device: Any) -> Screened:
        screened = screen([record.to(device) for record in as_records(data)], self.despike)
        records, first = screened.clean, screened.clean[0]
        taps = self.lags.taps(first.output_names, first.input_names)
        self._bind(records, Wiring.shift_register(taps, first.n_u, first.n_y))
        self.facts["taps"] = [list(tap) for tap in taps]
        self.facts["info"] = screened.counts()
        self.put("channels", self.features.new_tensor([tap.channel for tap in taps]))
        return screened

    def rows(self, data: Records, instruments: Sequence[IOData] | None = None) -> LaggedRows:
        """The regression rows of some data, as the regressor sees them."""
        records = [record.to(self.mean.device) for record in self.match(data)]
        return LaggedRows(records, self.taps, self._units(), self.regressor_names, instruments)

    def typical_features(self, records: Sequence[IOData]) -> Tensor:
        """A sample of the regressor's features on some data, with slow outputs interpolated."""
        return self.rows([with_slow_outputs_bridged(r) for r in records]).preview.X.to(self.mean)

    def _units(self) -> Scaling:
        typical = Scaling(self.mean, self.std)
        return typical if self.scale else Scaling.identity(len(self.mean), self.mean)

    def _scalings(self) -> tuple[Scaling, Scaling]:
        units = self._units()
        return units.pick(self.channels), units.pick(slice(self.n_y))

    def state_scaling(self) -> Scaling:
        return Scaling(self.mean, self.std).pick([tap.channel for tap in register(self.taps)])

    def simulate(self, u: Any = None, y0: Any = None, **options: Any) -> Tensor:  # type: ignore[override]
        self._assume_channels(u, y0)
        return super().simulate(u, y0, **options)

    def predict(self, data: IOData, steps: int = 1) -> Tensor:
        self._assume_channels(data, None)
        return super().predict(data, steps)

    def initial_state(self, u: Any, y: Any = None) -> Tensor:
        self._assume_channels(u, y)
        return super().initial_state(u, y)

    def _assume_channels(self, u: Any, y: Any) -> None:
        """Without scaling, a ready regressor needs no fit: its first data shows the channels."""
        if self.facts or not getattr(self.regressor, "fitted", True):
            return
        if self.scale or (y is None and not isinstance(u, IOData)):
            raise NotFittedError(
                "This NARX is not fitted. Call fit first or, to use its regressor as it is, "
                "pass scale=False and give y0."
            )
        if not isinstance(u, IOData):
            signals = [None if v is None else as_tensor(v, "u and y0") for v in (u, y)]
            u, y = (v if v is None else v.new_zeros(17, *v.shape[1:][-1:]) for v in signals)
            u = IOData(u=u, y=y)
        with self._fitting():
            self.prepare(u, next(self.regressor.parameters(), self.mean).device)
            require_shapes(self.regressor, self.mean[self.channels].expand(2, -1), self.n_y)

    def _state_after(self, u: Tensor, y: Tensor) -> Tensor:
        n = y.shape[1]
        if y[:, n - self.warmup :].isnan().any():
            y = torch.stack([self._filled(*pair) for pair in zip(u, y, strict=True)])
        held = register(self.taps)
        recent = torch.cat([y[:, n - self.warmup :], u[:, n - self.warmup :]], 2)
        return recent[:, [self.warmup - tap.lag for tap in held], [tap.channel for tap in held]]

    def _track(self, u: Tensor, y: Tensor) -> Tensor:
        if not len(self.shifts):
            return u[:, :0]
        record = IOData(u=u, y=self._filled(u, y) if y.isnan().any() else y)
        return lagged(record, register(self.taps), slice(self.warmup, len(u))).to(u)

    @torch.no_grad()
    def _filled(self, u: Tensor, y: Tensor) -> Tensor:
        """The outputs, with the model's own prediction in place of each missing one."""
        n, y = self.warmup, y.detach().clone()
        if (absent := y.isnan().all(0)).any():
            name = self.output_names[int(absent.int().argmax())]
            raise DataError(f"The output {name!r} has no measured sample to start from.")
        y[:n] = bridged_tensor(y[: n + int((~y.isnan()).int().argmax(0).max()) + 1])[:n]
        state = self._state_after(u[None, :n], y[None, :n])
        if not self.compilable:
            for k in y.isnan().any(1).nonzero()[:, 0].tolist():
                state = self._state_after(u[None, k - n : k], y[None, k - n : k])
                y[k] = torch.where(y[k].isnan(), self.step(state[0], u[k])[0], y[k])
            return y
        newest = [
            [tap == (o, 1) for tap in register(self.taps)] + [np.inf] for o in range(self.n_y)
        ]
        run = self.loop().run(
            as_array(state), as_array(u[None, n:]), False, as_array(y[None, n:]), np.array(newest)
        )
        y[n:] = torch.where(y[n:].isnan(), torch.from_numpy(run.y[0]).to(y), y[n:])
        return y

    def starting_states(self, pieces: Sequence[IOData]) -> Tensor:
        n = self.warmup
        y = torch.stack([bridged_tensor(piece.y[: n + 64])[:n] for piece in pieces]).to(self.mean)
        y = torch.where(y.isnan(), self.mean[: self.n_y], y)
        return self._state_after(torch.stack([piece.u[:n] for piece in pieces]).to(y), y)
