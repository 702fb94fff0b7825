"""What RBFN, SVR and LSSVM share: they store a flat form and evaluate it."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torchsysid.data.rows import Rows
from torchsysid.data.scaling import Scaling
from torchsysid.errors import DataError, NotFittedError, PrecisionError
from torchsysid.regressors.flat import PARAMETERS, Flat, Group
from torchsysid.solvers.solution import FitInfo
from torchsysid.support.checks import as_tensor
from torchsysid.support.module import FittedModule, has_hooks, package_class

ROUNDING_LIMIT = 1e-4  # of the output's scale, in one evaluation
# The values of atoms that are computed at once: what a CPU's cache holds, or keeps a GPU busy.
CPU_BLOCK, GPU_BLOCK = 1 << 19, 1 << 25
LEAST_ROWS = 64  # in a block; with fewer, the calls cost more than the arithmetic
_SCALINGS = ("x_shift", "x_scale", "y_shift", "y_scale")


class FlatMap(FittedModule):
    """A static map from `(..., features)` to `(..., outputs)`, whose formula is a flat form."""

    x_shift: Tensor
    x_scale: Tensor
    y_shift: Tensor
    y_scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in _SCALINGS:
            self.put(name, torch.zeros(0, dtype=torch.float64))

    def structure(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        return {"class": package_class(self)}

    @property
    @abstractmethod
    def fitted(self) -> bool:
        """Whether it can be evaluated."""

    @abstractmethod
    def form(self) -> Flat:
        """The stored tensors as a function that torch evaluates."""

    @abstractmethod
    def free_parameters(self) -> dict[str, Tensor]:
        """The parameters that training may change, in the order of a Jacobian's columns."""

    @property
    def built_in(self) -> bool:
        """Whether the flat form is this module's formula."""
        return type(self).forward.__module__.startswith("torchsysid.")

    @property
    def compilable(self) -> bool:
        """Whether compiled code may stand in for calling this module."""
        return self.built_in and not has_hooks(self)

    def flat(self) -> Flat:
        """The flat form, for compiled code and exports. It shares this module's tensors."""
        return self.form()

    def forward(self, X: Any) -> Tensor:
        """Evaluate at `(..., features)` points."""
        form = self.form()
        return self._evaluate(form, X, len(form.weights))

    def _evaluate(self, formula: Callable[[Tensor], Tensor], X: Any, atoms: int) -> Tensor:
        """Check the points `X`, and apply `formula` to as many at a time as the cache holds."""
        X = as_tensor(X, "X", self.x_shift)
        if X.ndim == 0 or X.shape[-1] != len(self.x_shift):
            raise DataError(f"X must be (..., {len(self.x_shift)}), got {tuple(X.shape)}.")
        values = GPU_BLOCK if X.is_cuda else CPU_BLOCK
        size = max(LEAST_ROWS, values // max(atoms, 1))
        if torch.compiler.is_compiling() or X.numel() <= size * X.shape[-1]:
            return formula(X)
        blocks = [formula(block) for block in X.flatten(0, -2).split(size)]
        return torch.cat(blocks).unflatten(0, X.shape[:-1])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.fitted:
            require_precision(self.form, self.x_shift, fn)
        return super()._apply(fn, recurse)


class Regressor(FlatMap):
    """A map that is fitted to rows of features and outputs.

    The tensors of `Flat` are attributes; those that training may change are parameters.

    Attributes:
        groups: The flat form's groups of atoms; `None` before a fit.
        fit_info: How the last fit went, as an `info_type`. `info` shows it as a dict.
    """

    bias: Tensor
    linear: Tensor
    weights: Tensor
    centers: Tensor
    widths: Tensor
    projection: Tensor

    trains: ClassVar[bool] = False  # whether `fit` is iterative, and so takes training options
    info_type: ClassVar[type[FitInfo]] = FitInfo
    form_type: ClassVar[type[Flat]] = Flat

    def __init__(self) -> None:
        super().__init__()
        for name in PARAMETERS:
            self.put(name, torch.zeros(0, dtype=torch.float64))
        self.groups: tuple[Group, ...] | None = None
        self.fit_info: FitInfo | None = None

    def export_facts(self) -> dict[str, Any]:
        if self.groups is None:
            return {}
        facts: dict[str, Any] = {"groups": [group.saved() for group in self.groups]}
        if self.fit_info is not None:
            facts["info"] = self.info
        return facts

    def import_facts(self, facts: dict[str, Any]) -> None:
        self.groups = tuple(map(Group.from_saved, facts["groups"])) if "groups" in facts else None
        self.fit_info = self.info_type(**facts["info"]) if "info" in facts else None

    def fit_rows(self, rows: Rows, **options: Any) -> Self:
        """`fit` on rows that are served a block at a time."""
        raise NotImplementedError

    @property
    def fitted(self) -> bool:
        return self.groups is not None

    @property
    def info(self) -> dict[str, Any]:
        """How the last fit went: a copy of `fit_info`, as a dict."""
        return {} if self.fit_info is None else self.fit_info.as_dict()

    def form(self) -> Flat:
        if self.groups is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return self.form_type(
            Scaling(self.x_shift, self.x_scale),
            Scaling(self.y_shift, self.y_scale),
            self.bias,
            self.linear,
            self.weights,
            self.centers,
            self.widths,
            self.projection,
            self.groups,
        )

    def set_flat(self, flat: Flat, free: Collection[str]) -> Self:
        """Become `flat`, with the tensors named in `free` as parameters, and no `info`."""
        for name, value in zip(_SCALINGS, (*flat.inputs, *flat.outputs), strict=True):
            self.put(name, value)
        for name in PARAMETERS:
            self.put(name, getattr(flat, name), name in free and getattr(flat, name).numel() > 0)
        self.groups, self.fit_info = tuple(flat.groups), None
        return self

    def free_parameters(self) -> dict[str, Tensor]:
        held = {name: getattr(self, name) for name in PARAMETERS}
        return {name: tensor for name, tensor in held.items() if tensor.requires_grad}


def require_precision(
    form: Callable[[], Flat], held: Tensor, convert: Callable[[Tensor], Tensor]
) -> None:
    """Refuse a conversion to a floating-point type in which a model would be inaccurate.

    Args:
        form: Builds the model's formula. It is only called if the type gets coarser, because
            during a move between devices a model's parts may lie on both.
        held: One of the model's tensors.
        convert: What is about to be applied to each of them.
    """
    after = convert(held.new_zeros(1)).dtype
    if held.is_meta or torch.finfo(after).eps <= torch.finfo(held.dtype).eps:
        return
    error = form().rounding_error(after)
    if error > ROUNDING_LIMIT:
        raise PrecisionError(
            f"In {after} this model's rounding error would be about {error:.0e} of the output's "
            "scale, because large numbers cancel in it. Keep it in float64, or fit a more "
            "strongly regularised model to signals without a large offset."
        )
