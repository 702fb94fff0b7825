"""Fitting a module of the user's own as a regressor."""

from typing import Any

from torch import nn

from torchsysid.data.rows import Rows
from torchsysid.regressors.rbfn import MAX_ROWS, batches
from torchsysid.training.objective import ModuleObjective, Plan, Stage

SECOND_ORDER_WORK = 2e10  # the most rows × parameters² for which Levenberg-Marquardt pays


def fit_module(net: nn.Module, rows: Rows, validation: Rows | None = None, **options: Any) -> None:
    """Call the module's own `fit(X, Y)` if it has one, and otherwise train it from where it is."""
    own_fit = getattr(net, "fit", None)
    parameters = [p for p in net.parameters() if p.requires_grad]
    if own_fit is not None:
        own_fit(*rows.sample(rows.total)[:2])
    elif parameters:
        from torchsysid.training.runner import train

        net.to(rows.preview.X.device)

        def objective(of: Rows) -> ModuleObjective:
            X, Y, _ = of.take(of.positions(MAX_ROWS))
            return ModuleObjective(net, X.to(parameters[0]), Y.to(parameters[0]))

        options["validation"] = validation and objective(validation)
        random = any(isinstance(m, nn.Dropout | nn.BatchNorm1d) for m in net.modules())
        if rows.total * sum(p.numel() for p in parameters) ** 2 <= SECOND_ORDER_WORK and not random:
            train(net, Plan([Stage(lambda: objective(rows), 100)]), 100, optimizer="lm", **options)
        else:
            work = [
                tuple(part.to(parameters[0]) for part in pair) for pair in batches(rows, 0, 256)
            ]
            train(net, work, -(-10_000 // len(work)), optimizer="adam", **options)
            net.eval()
