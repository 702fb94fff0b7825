"""The choices that a user has made for `identify`, and which recipes they leave."""

from dataclasses import dataclass, replace
from typing import Any

from torchsysid.data.lags import Lags
from torchsysid.dynamics.disturbance import require_order
from torchsysid.errors import DataError, SettingError
from torchsysid.linear.fitting import MAX_ORDER
from torchsysid.regressors.start import SVR_ROWS
from torchsysid.regressors.tail import require_tail
from torchsysid.selection.families import FAMILIES, family_names
from torchsysid.selection.recipe import Family, Form, Recipe
from torchsysid.support.checks import require_choice, require_count, require_positive


@dataclass(frozen=True)
class Pins:
    """The choices that the user has made; see `identify`."""

    family: Any = None
    lags: Lags | None = None
    order: int | None = None
    delay: Any = None
    feedthrough: bool | None = None
    n_centers: int | None = None
    projection: int | None = None
    degree: int | None = None
    prior: float | None = None
    max_warmup: int | None = None
    noise: int | None = None
    tail: int | None = None

    def __post_init__(self) -> None:
        for name in ("order", "n_centers", "max_warmup"):
            require_count(name, getattr(self, name), least=0)
        for name in ("projection", "degree"):
            require_count(name, getattr(self, name))
        require_order(self.noise)
        require_tail(self.tail or 0)
        require_positive("prior", self.prior, or_zero=True)
        if (self.order or 0) > MAX_ORDER:
            raise SettingError(f"order must be at most {MAX_ORDER}, got {self.order}.")
        if (self.n_centers or 0) > SVR_ROWS:
            raise SettingError(f"n_centers must be at most {SVR_ROWS}, got {self.n_centers}.")
        if not isinstance(self.lags, Lags | None):
            raise SettingError(f"lags must be a tsi.Lags, got {self.lags!r}.")
        if self.lags and (self.order, self.delay, self.feedthrough) != (None,) * 3:
            raise SettingError("lags already fixes order, delay and feedthrough; pin only one.")
        if self.lags and self.max_warmup is not None and self.lags.largest > self.max_warmup:
            raise SettingError(f"{self.lags} needs more than max_warmup={self.max_warmup}.")
        if not self.families():
            raise SettingError("No model family suits all the pinned choices. Pin fewer.")

    def require_samples(self, consecutive: int) -> None:
        """Refuse pins that reach further back than the longest stretch of the data."""
        delays = self.delay if isinstance(self.delay, list | tuple) else [self.delay or 0]
        for samples in delays:
            require_count("delay", samples, least=0)
        reach = self.lags.largest if self.lags else max([self.order or 0, *delays])
        if reach >= consecutive:
            raise DataError(
                f"The pinned order, delay or lags reach {reach} samples back, but the longest "
                f"stretch of the data has {consecutive}."
            )

    def families(self) -> list[Family]:
        """The families that are asked for, and to which every pin applies."""
        names = [self.family] if isinstance(self.family, str) else self.family or family_names()
        for name in names:
            require_choice("family", name, family_names())
        return [f for name in names for f in FAMILIES if f.name == name and self._apply_to(f)]

    def _apply_to(self, family: Family) -> bool:
        if family.form is not Form.LAGS and (self.lags or self.order == 0):
            return False
        if family.form is Form.FIXED and (self.order, self.delay, self.feedthrough) != (None,) * 3:
            return False
        if self.n_centers == 0 and not family.linear:
            return False
        if (self.n_centers or self.projection) and not family.network:
            return False
        if self.tail and not (family.network and family.form is Form.STATES):
            return False
        return not self.degree or family.size == "degree"

    def delays(self, found: tuple[int, ...]) -> tuple[int, ...]:
        """The dead times to use, given those that were `found`."""
        if self.delay is not None:
            pinned = (
                self.delay if isinstance(self.delay, list | tuple) else [self.delay] * len(found)
            )
            if len(pinned) != len(found):
                raise SettingError(f"delay has {len(pinned)} entries for {len(found)} inputs.")
            for samples in pinned:
                require_count("delay", samples, least=int(self.feedthrough is False))
            return tuple(pinned)
        if self.feedthrough is None:
            return tuple(max(delay, 0) for delay in found)
        return tuple(0 if self.feedthrough else max(delay, 1) for delay in found)

    def apply(self, recipe: Recipe) -> Recipe:
        """The recipe with every pinned choice put in."""
        pinned: dict[str, Any] = {
            "order": self.order,
            "prior": self.prior,
            "tail": self.tail if recipe.family.network else None,
            "size": self.n_centers if recipe.family.network else self.degree,
            "projection": self.projection if recipe.family.network else None,
        }
        if self.lags:
            return replace(recipe, **_given(pinned | {"order": 1, "taps": 1}), delays=())
        return replace(recipe, **_given(pinned), delays=self.delays(recipe.delays))

    def lags_of(self, recipe: Recipe, inputs: tuple[str, ...]) -> Lags | None:
        """Those of a NARX recipe."""
        if recipe.family.form is not Form.LAGS:
            return None
        spans = [range(delay, delay + recipe.taps) for delay in recipe.delays]
        return self.lags or Lags(y=recipe.order, u=dict(zip(inputs, spans, strict=True)))


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
