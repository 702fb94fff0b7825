"""Fitting a module of the user's own as a regressor."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from torchsysid.data.rows import Rows
from torchsysid.errors import DataError, SettingError
from torchsysid.regressors.rbfn import MAX_ROWS, batches
from torchsysid.training.objective import ModuleObjective, Plan, Stage

SECOND_ORDER_WORK = 2e10  # the most rows × parameters² for which Levenberg-Marquardt pays
STEPS = 10_000  # of Adam, otherwise


def fit_module(net: nn.Module, rows: Rows, validation: Rows | None = None, **options: Any) -> None:
    """Call the module's own `fit(X, Y)` if it has one, and otherwise train it from where it is.

    The module is left in evaluation mode. If training fails, it keeps the weights that it had.
    """
    X, Y, _ = rows.preview
    if (own_fit := getattr(net, "fit", None)) is not None:
        own_fit(*rows.sample(rows.total)[:2])
    with torch.random.fork_rng([X.device] if X.is_cuda else []):
        torch.default_generator.manual_seed(0)  # for dropout and lazy layers
        if X.is_cuda:
            torch.cuda.default_generators[X.device.index].manual_seed(0)
        require_shapes(net.to(X.device), X[:2], Y.shape[1])
        if own_fit is None and any(p.requires_grad for p in net.parameters()):
            start = copy.deepcopy(net.state_dict())
            try:
                _train(net, rows, validation, **options)
            except BaseException:
                net.load_state_dict(start)
                raise


def require_shapes(net: nn.Module, X: Tensor, outputs: int) -> None:
    """Put `net` in evaluation mode, and check that it maps the rows `X` to `outputs` columns."""
    wanted = f"The regressor must map (..., {X.shape[1]}) features to (..., {outputs}) outputs"
    try:
        with torch.no_grad():
            shape = net.eval()(X.to(next(net.parameters(), X).dtype)).shape
    except (RuntimeError, DataError) as error:
        raise SettingError(f"{wanted}, as the lags and channels ask, but: {error}") from error
    if shape != (len(X), outputs):
        raise SettingError(f"{wanted}, but for {len(X)} rows it returns {tuple(shape)}.")


def _train(net: nn.Module, rows: Rows, validation: Rows | None, **options: Any) -> None:
    from torchsysid.training.runner import train

    parameters = [p for p in net.parameters() if p.requires_grad]

    def objective(of: Rows) -> ModuleObjective:
        X, Y, _ = of.take(of.positions(MAX_ROWS))
        return ModuleObjective(net, X.to(parameters[0]), Y.to(parameters[0]))

    options["validation"] = validation and objective(validation)
    small = rows.total * sum(p.numel() for p in parameters) ** 2 <= SECOND_ORDER_WORK
    if small and _has_row_jacobians(net, *(p[:2].to(parameters[0]) for p in rows.preview[:2])):
        train(net, Plan([Stage(lambda: objective(rows), 100)]), 100, optimizer="lm", **options)
    else:
        work = batches(rows, 0, 256)
        train(net, work, -(-STEPS // len(work)), optimizer="adam", **options)


@torch.no_grad()
def _has_row_jacobians(net: nn.Module, X: Tensor, Y: Tensor) -> bool:
    """False for dropout, batch statistics, and whatever else `torch.func` cannot map over rows."""
    trial = ModuleObjective(copy.deepcopy(net).train(), X, Y)
    try:
        trial.normal_equations(Y.new_ones(Y.shape[1], dtype=torch.float64))
    except RuntimeError, ValueError:
        return False
    return True
