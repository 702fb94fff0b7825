"""The annealing robust learning algorithm as a Lightning module."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import lightning
import torch
from torch import Tensor, nn

from torchsysid.errors import DivergenceError, SettingError
from torchsysid.support import ranks
from torchsysid.support.checks import require_choice, require_positive
from torchsysid.training import board
from torchsysid.training.descent import Descent
from torchsysid.training.levenberg import LevenbergMarquardt
from torchsysid.training.loss import Annealing, logistic_loss
from torchsysid.training.objective import SAMPLE, ModuleObjective, Objective, Plan, Stage

OptimizerChoice = str | Callable[[Iterable[Any]], torch.optim.Optimizer]
_OPTIMIZERS = {"gd": torch.optim.SGD, "adam": torch.optim.Adam}


class ARLA(lightning.LightningModule):
    """Trains `net` on the logistic loss while its cut-off β is lowered (RBFN paper, section IV).

    Batches are `(X, Y)` pairs. `val_loss` is taken at the first β, so that it can be compared
    between epochs by `EarlyStopping` and `ModelCheckpoint`.

    Args:
        net: A module from `(..., features)` to `(..., outputs)`. An `RBFN` without sizes is
            initialised from the training data by SVR and LSR.
        optimizer: `"gd"`, the paper's gradient descent; `"lm"`, one Levenberg-Marquardt step an
            epoch on all of its batches; `"adam"`; or a function from parameters to an optimiser.
        lr: The learning rate. For `"gd"` it defaults to one over the loss's largest curvature.
        robust: If false, train on the squared error instead.
    """

    def __init__(
        self,
        net: nn.Module,
        optimizer: OptimizerChoice = "gd",
        lr: float | None = None,
        robust: bool = True,
    ) -> None:
        super().__init__()
        if not callable(optimizer):
            require_choice("optimizer", optimizer, ("lm", *_OPTIMIZERS))
        require_positive("lr", lr)
        self.net, self.optimizer, self.lr = net, optimizer, lr
        self.automatic_optimization = optimizer != "lm"
        self.descent = Descent(Annealing(2 if optimizer == "lm" else 1, robust))
        self.save_hyperparameters(
            {"lr": lr, "robust": robust}
            | ({} if callable(optimizer) else {"optimizer": optimizer}),
            logger=False,
        )
        self.channels: board.Channels | None = None
        self.quiet = False  # set for runs that nobody watches, to save the cost of logging
        self._batches: list[Any] = []
        self._seen = {"train": board.Tally(), "val": board.Tally()}

    @property
    def beta(self) -> Tensor:
        """The present cut-off, per output, in squared standardised units."""
        return self.descent.annealing.beta

    def forward(self, X: Tensor) -> Tensor:
        return self.net(X)

    def compare(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The standardised targets and errors of a batch, as `(rows, outputs)`."""
        if isinstance(batch, Objective):
            return batch.targets(), batch.residuals()
        modelled = self.net(batch[0])
        measured = batch[1].to(modelled).reshape(modelled.shape)
        scale = getattr(self.net, "y_scale", 1.0)
        return (measured / scale).flatten(0, -2), ((measured - modelled) / scale).flatten(0, -2)

    def setup(self, stage: str) -> None:
        # This runs before a checkpoint is restored, so it cannot overwrite resumed weights.
        net: Any = self.net
        if stage == "fit" and hasattr(net, "initialize") and not net.fitted:
            loader: Any = self.trainer.fit_loop._data_source.dataloader()
            with self.together():
                net.initialize(*_join(list(loader)))

    def together(self) -> AbstractContextManager[None]:
        """The context in which sums run over all of the Trainer's ranks."""
        return ranks.across_ranks(self.trainer.world_size > 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters = [p for p in self.net.parameters() if p.requires_grad]
        if self.optimizer == "lm":
            return LevenbergMarquardt(parameters)
        build: Any = self.optimizer if callable(self.optimizer) else _OPTIMIZERS[self.optimizer]
        return build(parameters, **({"lr": self.lr} if self.lr else {}))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        last = self.trainer.is_last_batch or batch_idx + 1 >= self.trainer.num_training_batches
        with self.together():
            if self.automatic_optimization:
                return self._first_order(batch, last)
            self._batches.append(batch)
            if last:
                self._second_order()
        return None

    def _first_order(self, batch: Any, last: bool) -> Tensor:
        targets, errors = self.compare(batch)
        annealing, seen = self.descent.annealing, self._seen["train"]
        if not annealing.facts["clock"]:
            annealing.advance(ranks.joined(errors.detach()[:SAMPLE].double()))
            if self.optimizer == "gd" and self.lr is None:
                self.trainer.optimizers[0].param_groups[0]["lr"] = self._safe_rate(batch)
        seen.add(targets, errors, self.beta)
        loss = logistic_loss(errors, self.beta).mean(0).sum()
        if last:
            if not loss.isfinite():
                raise DivergenceError(f"Training diverged in epoch {self.current_epoch}. Lower lr.")
            # Lowered here rather than at the next epoch's start, so that checkpoints hold it.
            sample = ranks.joined(seen.errors())
            self._report("train")
            annealing.advance(sample)
        return loss

    def _second_order(self) -> None:
        batches, self._batches = self._batches, []
        plan = batches[0]
        if not isinstance(plan, Plan):
            objective = self._objective(batches)
            plan = Plan([Stage(lambda: objective, 1)])
        objective, errors = self.descent.epoch(plan, self.optimizers())
        if not self.quiet:
            self._seen["train"].add(objective.targets(), errors, self.beta)
            self._report("train")
        self.trainer.should_stop |= plan is batches[0] and self.descent.facts["done"]

    def _objective(self, batches: Sequence[Any]) -> Objective:
        X, Y = _join(batches)
        net: Any = self.net
        return net.objective(X, Y) if hasattr(net, "objective") else ModuleObjective(net, X, Y)

    @torch.no_grad()
    def _safe_rate(self, batch: Any) -> float:
        objective = self._objective([[part[:: 1 + len(part) // 512] for part in batch]])
        if sum(p.numel() for p in objective.parameters) > 5000:
            raise SettingError("This network is too large for an automatic rate. Pass lr=.")
        matrix = objective.normal_equations(self.beta + torch.inf)[0] / len(objective)
        return self.trainer.world_size / float(
            torch.linalg.eigvalsh(ranks.total(matrix)[:-1, :-1])[-1]
        )

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._seen["val"].add(*self.compare(batch), self.descent.annealing.start, self.beta)

    def on_validation_epoch_end(self) -> None:
        with self.together():
            self._report("val")

    def _report(self, split: str) -> None:
        seen, self._seen[split] = self._seen[split], board.Tally()
        if self.quiet or self.trainer.sanity_checking:
            return
        channels = self.channels or board.Channels.of(self.net, seen.errors().shape[1])
        scalars = seen.scalars(split, channels)
        if split == "train":
            scalars |= channels.label("beta", self.beta)
        # The ranks have already agreed on these values; the maximum only tells Lightning so.
        self.log_dict(
            scalars, on_step=False, on_epoch=True, batch_size=1, sync_dist=True, reduce_fx="max"
        )
        self._last = split, seen, channels
        if split == "train" and self.current_epoch.bit_count() <= 1:
            board.draw_histograms(self.loggers, self.net, self.current_epoch)

    def on_train_end(self) -> None:
        if hasattr(self, "_last"):
            board.draw_histograms(self.loggers, self.net, self.current_epoch)
            board.draw_fit(self.loggers, *self._last, self.current_epoch)


def _join(batches: Sequence[Any]) -> tuple[Tensor, Tensor]:
    X, Y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    return X.flatten(0, -2), Y.reshape(X.shape[:-1].numel(), -1)
