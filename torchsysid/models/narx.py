"""Models whose regressors are past outputs and inputs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsysid.data.gaps import (
    bridged_tensor,
    skips_samples,
    slowest_spacing,
    with_slow_outputs_bridged,
)
from torchsysid.data.lags import Lags, Tap, tap_names
from torchsysid.data.record import IOData, Records, as_records
from torchsysid.data.rows import PREVIEW, LaggedRows, lagged
from torchsysid.data.scaling import Scaling
from torchsysid.data.screening import Screened, screen
from torchsysid.dynamics.disturbance import require_order
from torchsysid.dynamics.transition import Correction
from torchsysid.dynamics.wiring import Wiring, register
from torchsysid.errors import DataError, NotFittedError, SettingError
from torchsysid.models.base import AdditiveTerm
from torchsysid.models.info import ModelInfo
from torchsysid.models.refine import refine
from torchsysid.models.regressor import RegressorModel
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.custom import fit_module, require_shapes
from torchsysid.regressors.expansion import Expansion
from torchsysid.regressors.priors import kernel_prior
from torchsysid.regressors.rbfn import RBFN
from torchsysid.regressors.tail import gaussians
from torchsysid.support import ranks
from torchsysid.support.checks import as_array, as_tensor
from torchsysid.training.prior import Prior

# After free-run training: how far a predictor moves from its own newest output to the measured one.
MEASURED_SHARES = (1.0, 0.5, 0.15, 0.0)
NAMED_REGRESSORS = 12  # the most that `print` lists
LOOK_AHEAD = 64  # samples in which a gap at the start of a training piece may find its other end


class NARX(RegressorModel):
    """`y[k] = regressor(past outputs, past and present inputs)`.

    Args:
        regressor: Any module from `(..., features)` to `(..., outputs)`.
        lags: Which samples are its features.
        scale: Whether the regressor sees standardised channels. With `scale=False`, a regressor
            that is ready to use can be simulated without `fit`.
        despike: Whether sensor spikes and a logger's marks, such as -9999, count as missing.
    """

    lags: Lags
    channels: Tensor  # of each feature, counting the outputs first

    def __init__(
        self, regressor: nn.Module, lags: Lags, scale: bool = True, *, despike: bool = True
    ) -> None:
        if not (isinstance(regressor, nn.Module) and isinstance(lags, Lags)):
            raise SettingError(
                f"NARX takes a torch module and a tsi.Lags, got {type(regressor).__name__} and "
                f"{type(lags).__name__}."
            )
        super().__init__()
        self.regressor, self.lags, self.scale, self.despike = regressor, lags, scale, despike
        self._taps: list[Tap] = []
        self.put("channels", self.features)

    @property
    def taps(self) -> list[Tap]:
        """The regressors, in order."""
        self.require_fitted()
        return self._taps

    @property
    def regressor_names(self) -> list[str]:
        """Names such as `level[k-1]`, in the order of the regressor's features."""
        return tap_names(self.taps, self.output_names + self.input_names)

    @property
    def warmup(self) -> int:
        return max(tap.lag for tap in self._taps) if self.fitted else self.lags.largest

    @property
    def lead_in(self) -> int:
        return self.warmup

    @property
    def dead_times(self) -> tuple[int | None, ...]:
        lags = [[t.lag for t in self.taps if t.channel == self.n_y + i] for i in range(self.n_u)]
        return tuple(min(own, default=None) for own in lags)

    @property
    def outputs_in_state(self) -> list[int]:
        return [tap.channel for tap in register(self.taps)[: self._live]]

    def _kind_and_size(self) -> list[str]:
        return [self._regressor_kind(), f"{len(self.taps)} regressors"]

    def _details(self) -> dict[str, str]:
        names = self.regressor_names
        if len(names) > NAMED_REGRESSORS:
            names = [*names[: NAMED_REGRESSORS - 1], "...", names[-1]]
        return super()._details() | {"regressors": ", ".join(names)}

    def export_facts(self) -> dict[str, Any]:
        return super().export_facts() | {"taps": self._taps} if self.fitted else {}

    def import_facts(self, facts: dict[str, Any]) -> None:
        super().import_facts(facts)
        self._taps = [Tap(*tap) for tap in facts.get("taps", ())]

    def structure(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        if not facts:
            return super().structure(facts)
        outputs, inputs = facts["outputs"], facts["inputs"]
        lags = tap_names(self.lags.taps(outputs, inputs), outputs + inputs)
        return super().structure(facts) | {"scale": bool(self.scale), "lags": lags}

    def fit(
        self,
        data: Records,
        *,
        noise: int = 0,
        validation: Records | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        device: Any = None,
    ) -> Self:
        """Fit the regressor to the one-step error of one or several recordings.

        An output that skips most samples has no one-step error. It is interpolated for a first
        fit, which is then trained on the free-run error of the measured samples.

        Args:
            data: The training data.
            noise: The order of a disturbance model. With one, the fit goes on as in `refine`.
            validation: Data to score in TensorBoard while an iterative fit runs.
            log_dir: Where an iterative fit writes TensorBoard logs.
            device: Where to fit; by default where the data is.
        """
        require_order(noise)
        with self._unchanged_on_failure():
            screened = self._prepare(data, device)
            records = screened.clean
            options: dict[str, Any] = {}
            if getattr(self.regressor, "trains", True) and log_dir is not None:
                options = {
                    "log_dir": log_dir,
                    "validation": validation and self.rows(validation),
                    "names": self.output_names,
                    "units": self.regressor_units()[1],
                }
            interpolating = self._lacks_rows(records)
            if interpolating:
                records = [with_slow_outputs_bridged(record) for record in records]
            self._fit(records, **options)
            if isinstance(self.regressor, Regressor):
                self.fit_info = self.fit_info.updated(self.regressor.info)
            if interpolating:
                self._refine(screened.clean, noise, log_dir)
            elif noise:
                self._fit_with_disturbances(records, noise, log_dir)
            screened = screened.reviewed(self.predict)
        return super().trained_on(screened.clean, **screened.counts())

    def trained_on(self, records: Sequence[IOData], **info: Any) -> Self:
        if isinstance(self.regressor, Expansion):  # training has moved the means of its terms
            self.regressor.center_terms(self.typical_features(records))
        return super().trained_on(records, **info)

    def parameter_prior(self, records: Sequence[IOData], strength: float) -> Prior:
        if isinstance(self.regressor, Expansion) and self.compilable:
            return kernel_prior(self.regressor, self.typical_features(records), strength)
        return super().parameter_prior(records, strength)

    def additive_terms(self) -> list[AdditiveTerm]:
        if not isinstance(self.regressor, Expansion):
            return []
        terms, names = self.regressor.fitted_kernel.terms, self.regressor_names
        curved = [t.columns[0] for t in terms if len(t.columns) == 1 and not t.is_linear]
        return [AdditiveTerm(names[i], i, self.taps[i].channel) for i in dict.fromkeys(curved)]

    def with_settings_of_fit(self, prior: float, despike: bool) -> Self:
        net = self.regressor
        if not isinstance(net, RBFN):
            return self.rebuilt(despike=despike)
        sizes = {"n_centers": gaussians(net.form()), "projection": net.projection.shape[1] or True}
        return self.rebuilt(
            regressor=net.rebuilt(**sizes, prior=prior, epochs=None), despike=despike
        )

    def around(self, regressor: nn.Module) -> NARX:
        """A model with these channels, lags and scaling, and another regressor."""
        other = NARX(regressor, self.lags, self.scale, despike=self.despike)
        other.import_facts(self.export_facts())
        for name, buffer in self.named_buffers(recurse=False):
            other.put(name, buffer)
        return other

    def _lacks_rows(self, records: list[IOData]) -> bool:
        """Whether an output is so slow that most of its samples have no complete regressor row."""
        spacing = max(ranks.each(max(map(slowest_spacing, records))))
        if not any(ranks.each(any(map(skips_samples, records)))) or not self._trainable():
            return False
        rows = self.rows(records)
        complete = sum(ranks.each(len(rows.take(rows.positions(PREVIEW)).X)))
        return complete < min(PREVIEW, rows.total) / spacing / 2

    def _trainable(self) -> bool:
        return isinstance(self.regressor, Regressor) or self.n_parameters > 0

    def _fit(self, records: list[IOData], **options: Any) -> None:
        if isinstance(self.regressor, Regressor):
            self.regressor.fit_rows(self.rows(records), **options)
        else:
            fit_module(self.regressor, self.rows(records), **options)

    def _refine(self, records: list[IOData], noise: int, log_dir: Any) -> None:
        refined = refine(self, records, noise=noise, log_dir=log_dir, despike=False)
        self.load_state_dict(refined.state_dict())

    def _fit_with_disturbances(self, records: list[IOData], noise: int, log_dir: Any) -> None:
        """Go on from `_fit` to a plant with a disturbance model of the order `noise`."""
        self._refine(records, noise, log_dir)

    def prepare(self, data: Records, device: Any = None) -> list[IOData]:
        """Take channels and scaling from the data; return it with any spikes marked as missing."""
        return self._prepare(data, device).clean

    def _prepare(self, data: Records, device: Any) -> Screened:
        screened = screen([record.to(device) for record in as_records(data)], self.despike)
        records, first = screened.clean, screened.clean[0]
        taps = self.lags.taps(first.output_names, first.input_names)
        self._bind(records, Wiring.shift_register(taps, first.n_u, first.n_y))
        self._taps, self.fit_info = list(taps), ModelInfo().updated(screened.counts())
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

    def regressor_units(self) -> tuple[Scaling, Scaling]:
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
        if self.fitted or not getattr(self.regressor, "fitted", True):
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
        with self._unchanged_on_failure():
            self.prepare(u, next(self.regressor.parameters(), self.mean).device)
            require_shapes(self.regressor, self.mean[self.channels].expand(2, -1), self.n_y)

    def _state_after(self, u: Tensor, y: Tensor) -> Tensor:
        n = y.shape[1]
        if y[:, n - self.warmup :].isnan().any():
            y = torch.stack([self._filled(*pair) for pair in zip(u, y, strict=True)])
        held = register(self.taps)
        recent = torch.cat([y[:, n - self.warmup :], u[:, n - self.warmup :]], 2)
        return recent[:, [self.warmup - tap.lag for tap in held], [tap.channel for tap in held]]

    def states_along(self, u: Tensor, y: Tensor) -> Tensor:
        if not len(self.shifts):
            return u[:, :0]
        n, disturbance = self.warmup, self.disturbance
        if not (len(disturbance.gain) or disturbance.with_plant):  # then states are measurements
            record = IOData(u=u, y=self._filled(u, y) if y.isnan().any() else y)
            return lagged(record, register(self.taps), slice(n, len(u))).to(u)
        first = as_array(self._state_after(u[None, :n], self._bridged_start(y)[None]))
        correction = Correction(as_array(y[None, n:]), self.predictor_gain())
        return u.new_tensor(
            self.transition().run(first, as_array(u[None, n:]), True, correction).path[0]
        )

    def usual_gain(self) -> np.ndarray:
        """It puts each measurement in place of the model's own newest output."""
        held = register(self.taps)[: self._live]
        newest = [
            [float(tap == (output, 1)) for tap in held] + [np.inf] for output in range(self.n_y)
        ]
        return np.array(newest)

    def possible_gains(self) -> list[np.ndarray]:
        if not (self.n_u and self._live):
            return []
        gain = self.usual_gain()
        return [np.c_[share * gain[:, :-1], gain[:, -1]] for share in MEASURED_SHARES]

    def _bridged_start(self, y: Tensor) -> Tensor:
        """The first `warmup` outputs, with straight lines across their gaps."""
        absent = y.isnan().all(0)
        if absent.any():
            name = self.output_names[int(absent.int().argmax())]
            raise DataError(f"The output {name!r} has no measured sample to start from.")
        last_to_appear = int((~y.isnan()).int().argmax(0).max())
        return bridged_tensor(y[: self.warmup + last_to_appear + 1])[: self.warmup]

    @torch.no_grad()
    def _filled(self, u: Tensor, y: Tensor) -> Tensor:
        """The outputs, with the model's own prediction in place of each missing one."""
        n, y = self.warmup, y.detach().clone()
        y[:n] = self._bridged_start(y)
        state = self._state_after(u[None, :n], y[None, :n])
        correction = Correction(as_array(y[None, n:]), self.usual_gain())
        run = self.transition().run(as_array(state), as_array(u[None, n:]), False, correction)
        y[n:] = torch.where(y[n:].isnan(), torch.from_numpy(run.y[0]).to(y), y[n:])
        return y

    def starting_states(self, pieces: Sequence[IOData]) -> Tensor:
        n = self.warmup
        y = torch.stack([bridged_tensor(piece.y[: n + LOOK_AHEAD])[:n] for piece in pieces]).to(
            self.mean
        )
        y = torch.where(y.isnan(), self.mean[: self.n_y], y)
        return self._state_after(torch.stack([piece.u[:n] for piece in pieces]).to(y), y)
