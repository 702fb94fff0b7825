"""What a training run shows in TensorBoard."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn

from torchsysid.data.scaling import Scaling
from torchsysid.support import ranks
from torchsysid.training.loss import logistic_loss
from torchsysid.training.objective import SAMPLE


class Channels(NamedTuple):
    """The outputs' names, and the map from the loss's standardised units to physical ones."""

    names: Sequence[str]
    scaling: Scaling

    @classmethod
    def of(cls, net: nn.Module, count: int) -> Channels:
        """The channels of a bare regressor."""
        scale = getattr(net, "y_scale", torch.ones(count))
        return cls([f"y{i + 1}" for i in range(count)], Scaling(torch.zeros_like(scale), scale))

    def within(self, names: Sequence[str], units: Scaling) -> Channels:
        """The channels of a model that applies `units` before its regressor."""
        own = Scaling(*(part.to(units.shift) for part in self.scaling))
        return Channels(names, own.after(units))

    def label(self, prefix: str, values: Tensor) -> dict[str, float]:
        """The mean as `prefix`, and each output's value as `prefix/name`."""
        each = {f"{prefix}/{name}": v for name, v in zip(self.names, values.tolist(), strict=True)}
        return {prefix: sum(each.values()) / len(each)} | each


class Tally:
    """An epoch's running sums, and a bounded sample of its targets and errors."""

    def __init__(self) -> None:
        self.sums: Tensor = torch.zeros(())
        self.pairs: list[Tensor] = []

    @torch.no_grad()
    def add(self, targets: Tensor, errors: Tensor, beta: Tensor, cut: Tensor | None = None) -> None:
        """Count a batch: its loss at `beta`, and its errors beyond the `cut` (default: beta)."""
        errors = errors.double()
        square = errors.square()
        beyond = square > (beta if cut is None else cut)
        parts = square == square, logistic_loss(errors, beta), square, beyond
        self.sums = self.sums + torch.stack(parts).nansum(1)
        self.pairs.append(torch.stack([targets, errors], -1)[:: 1 + len(errors) // (4 * SAMPLE)])
        if len(self.pairs) > 256:
            joined = torch.cat(self.pairs)
            self.pairs = [joined[:: 1 + len(joined) // (4 * SAMPLE)]]

    def errors(self) -> Tensor:
        """The sampled errors."""
        return torch.cat(self.pairs)[..., 1]

    def scalars(self, split: str, channels: Channels) -> dict[str, float]:
        """The loss, the RMSE in physical units, and the share of weights below one half."""
        count, *sums = ranks.total(self.sums)
        loss, square, beyond = (part / count for part in sums)
        rmse = square.sqrt() * channels.scaling.scale.to(square)
        return channels.label(f"{split}_rmse", rmse) | {
            f"{split}_loss": float(loss.sum()),
            f"{split}_downweighted": float(beyond.mean()),
        }


def publish(trainer: Trainer, scalars: dict[str, float], headline: str) -> None:
    """Hand an epoch's scalars to the callbacks and loggers, and one to the progress bar.

    `LightningModule.log` does the same at a cost that grows with the square of their number, and
    that exceeds a small network's whole epoch.
    """
    values = torch.tensor(list(scalars.values()), dtype=torch.float64)
    tensors = dict(zip(scalars, values, strict=True))
    trainer.callback_metrics.update(tensors)
    trainer.logged_metrics.update(tensors)
    trainer.progress_bar_metrics[headline] = f"{scalars[headline]:.3g}"  # type: ignore[assignment]
    for logger in trainer.loggers:
        logger.log_metrics(scalars, trainer.current_epoch)


def draw_histograms(loggers: Sequence[Any], net: nn.Module, epoch: int) -> None:
    """One histogram for each parameter."""
    for writer in _writers(loggers):
        for name, parameter in net.named_parameters():
            if parameter.numel():
                writer.add_histogram(name, parameter, epoch)


def draw_fit(
    loggers: Sequence[Any], split: str, seen: Tally, channels: Channels, epoch: int
) -> None:
    """The measured outputs against the model's."""
    for writer in _writers(loggers):
        from matplotlib.figure import Figure

        targets, errors = torch.cat(seen.pairs)[:1000].unbind(-1)
        scaling = Scaling(*(part.to(targets) for part in channels.scaling))
        measured, modelled = scaling.undo(targets).cpu(), scaling.undo(targets - errors).cpu()
        figure = Figure(figsize=(9, 1 + 2 * len(channels.names)), layout="constrained")
        for i, axes in enumerate(figure.subplots(len(channels.names), squeeze=False)[:, 0]):
            axes.plot(measured[:, i], color="0.6", label="measured")
            axes.plot(modelled[:, i], linewidth=1, label="model")
            axes.set_ylabel(channels.names[i], parse_math=False)
        figure.axes[0].legend(ncols=2)
        writer.add_figure(f"{split}_fit", figure, epoch, close=False)


def _writers(loggers: Sequence[Any]) -> list[Any]:
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]
