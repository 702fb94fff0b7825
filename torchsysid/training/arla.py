"""The annealing robust learning algorithm as a Lightning module."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import lightning
import torch
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from torch import Tensor, nn

from torchsysid.errors import DataError, DivergenceError, SettingError
from torchsysid.support import ranks
from torchsysid.support.checks import require_choice, require_finite, require_positive
from torchsysid.support.codec import without_numpy
from torchsysid.support.devices import require_float64
from torchsysid.training import board
from torchsysid.training.descent import Descent
from torchsysid.training.levenberg import LevenbergMarquardt
from torchsysid.training.loss import Annealing, logistic_loss
from torchsysid.training.objective import (
    SAMPLE,
    ModuleObjective,
    Objective,
    Plan,
    Stage,
    flatten,
    trainable,
)
from torchsysid.training.termination import Termination

OptimizerChoice = str | Callable[[Iterable[Any]], torch.optim.Optimizer]
_OPTIMIZERS = {"gd": torch.optim.SGD, "adam": torch.optim.Adam}


class Planned:
    """A `Plan` as an epoch's only batch. Lightning would copy a bare one, objectives and all."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan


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
        optimizer = "lm" if optimizer is LevenbergMarquardt else optimizer
        if not callable(optimizer):
            require_choice("optimizer", optimizer, ("lm", *_OPTIMIZERS))
        require_positive("lr", lr)
        optimizer, lr, robust = without_numpy((optimizer, lr, robust))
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
        self._shown: tuple[str, board.Tally, board.Channels] | None = None
        self._counted = False
        self._needs_rate = False

    @property
    def beta(self) -> Tensor:
        """The present cut-off, per output, in squared standardised units."""
        return self.descent.annealing.beta

    @property
    def fitting(self) -> bool:
        """Whether a Trainer's `fit` is running on this module."""
        try:
            state = self.trainer.state
        except RuntimeError:  # no Trainer is attached
            return False
        return state.fn == TrainerFn.FITTING and state.status == TrainerStatus.RUNNING

    def forward(self, X: Tensor) -> Tensor:
        return self.net(X)

    def compare(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The standardised targets and errors of a batch, as `(rows, outputs)`."""
        if isinstance(batch, Objective):
            return batch.targets(), batch.residuals()
        X, Y = self._rows([batch])
        modelled, scale = self.net(X), getattr(self.net, "y_scale", 1.0)
        if modelled.shape != Y.shape:
            raise DataError(
                f"The network returns {tuple(modelled.shape)} for targets of {tuple(Y.shape)}. "
                "Both must be (rows, outputs)."
            )
        return Y / scale, (Y - modelled) / scale

    def _rows(self, batches: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Batches as one pair of matrices, in the network's precision."""
        if not all(len(batch) == 2 and isinstance(batch[0], Tensor) for batch in batches):
            raise DataError("Batches must be (X, Y) pairs: use DataLoader(TensorDataset(X, Y)).")
        X, Y = (torch.cat(parts) for parts in zip(*batches, strict=True))
        X = X[:, None] if X.ndim == 1 else X
        if Y.shape[: X.ndim - 1] != X.shape[:-1]:
            raise DataError(
                f"A batch must be (rows, features) and (rows, outputs), got {tuple(X.shape)} and "
                f"{tuple(Y.shape)}."
            )
        dtype = next((p.dtype for p in self.net.parameters()), torch.float64)
        X, Y = X.flatten(0, -2).to(dtype), Y.reshape(X.shape[:-1].numel(), -1).to(dtype)
        if not self.current_epoch:
            require_finite(X, "A batch's X")
            require_finite(Y, "A batch's Y", allow_nan=True)
        return X, Y

    def configure_callbacks(self) -> lightning.Callback:
        return Termination()

    def setup(self, stage: str) -> None:
        self._require_device()
        # This runs before a checkpoint is restored, so it cannot overwrite resumed weights.
        net: Any = self.net
        if stage == "fit" and hasattr(net, "initialize") and not net.fitted:
            # The public `trainer.train_dataloader` is None until after the optimiser is built.
            # Having it set up early would start its shuffling before a checkpoint is restored.
            loader: Any = self.trainer.fit_loop._data_source.dataloader()
            with self.together():
                net.initialize(*self._rows(list(loader)))

    def _require_device(self) -> None:
        require_float64(self.trainer.strategy.root_device, 'Use Trainer(accelerator="cpu").')

    def on_fit_start(self) -> None:
        trainer = self.trainer
        resumed = trainer.ckpt_path is not None  # the checkpoint sets the counters and the rate
        self._needs_rate = self.optimizer == "gd" and self.lr is None and not resumed
        if resumed or not trainer.current_epoch:
            return
        out_of_epochs = 0 <= (trainer.max_epochs or 0) <= trainer.current_epoch
        out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        if out_of_epochs or out_of_steps or trainer.should_stop:
            raise SettingError(
                f"This Trainer has already run {trainer.current_epoch} epochs and reached its "
                "limit, so it would not train. Make a new Trainer for each fit."
            )

    def together(self) -> AbstractContextManager[None]:
        """The context in which sums run over all of the Trainer's ranks."""
        return ranks.across_ranks(self.trainer.world_size > 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters = trainable(self.net.parameters())
        if self.optimizer == "lm":
            return LevenbergMarquardt(parameters)
        build: Any = self.optimizer if callable(self.optimizer) else _OPTIMIZERS[self.optimizer]
        return build(parameters, **({"lr": self.lr} if self.lr else {}))

    def on_train_start(self) -> None:
        with self.together():
            counts = ranks.each(self.trainer.num_training_batches)
            if len(set(counts)) > 1:
                raise DataError(
                    f"The ranks have {counts} batches, and Lightning would wait forever. Give "
                    "them equally many; their sizes may differ."
                )
        self._batches, self._seen["train"] = [], board.Tally()
        self.trainer.should_stop |= self.descent.done  # a finished plan was resumed

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        with self.together():
            if self.automatic_optimization:
                return self._first_order(batch)
            self._batches.append(batch)
            if self._ends_epoch(batch_idx):
                self._second_order()
        return None

    def _ends_epoch(self, batch_idx: int) -> bool:
        return self.trainer.is_last_batch or batch_idx + 1 >= self.trainer.num_training_batches

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._counted = False

    def _first_order(self, batch: Any) -> Tensor:
        targets, errors = self.compare(batch)
        if not self._counted:  # optimisers such as L-BFGS evaluate a batch several times
            if self.descent.annealing.epoch == 0:
                self.descent.annealing.advance(ranks.joined(errors.detach()[:SAMPLE].double()))
            if self._needs_rate:
                self._needs_rate = False
                self.trainer.optimizers[0].param_groups[0]["lr"] = self._safe_rate(batch)
            self._seen["train"].add(targets, errors, self.beta)
            self._counted = True
        # DDP averages over ranks, so each divides by their mean number of rows, not by its own.
        rows = ranks.total(torch.tensor(len(errors))).clamp_min(1) / self.trainer.world_size
        return logistic_loss(errors, self.beta).sum() / rows

    def optimizer_step(self, epoch: int, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(epoch, batch_idx, *args, **kwargs)
        if not self._ends_epoch(batch_idx):
            return
        # β is lowered here rather than at the next epoch's start, so that checkpoints hold it.
        with self.together():
            sample = ranks.joined(self._seen["train"].errors())
            if sample.isinf().any() or not flatten([*self.net.parameters()]).isfinite().all():
                raise DivergenceError(f"Training diverged in epoch {epoch}. Lower lr.")
            self._report("train")
        self.descent.annealing.advance(sample)

    def _second_order(self) -> None:
        batches, self._batches = self._batches, []
        planned = isinstance(batches[0], Planned)
        if planned:
            plan = batches[0].plan
        else:
            objective = self._objective(*self._rows(batches))
            plan = Plan([Stage(lambda: objective, 1)])
        objective, errors = self.descent.epoch(plan, self.optimizers())
        self.descent.done &= planned  # on batches, the Trainer decides
        self.trainer.should_stop |= self.descent.done
        if not self.quiet:
            self._seen["train"].add(objective.targets(), errors, self.beta)
            self._report("train")

    def _objective(self, X: Tensor, Y: Tensor) -> Objective:
        net: Any = self.net
        if not self.current_epoch:
            self.compare((X[:2], Y[:2]))  # checks the shapes, which compiled code does not
        return net.objective(X, Y) if hasattr(net, "objective") else ModuleObjective(net, X, Y)

    @torch.no_grad()
    def _safe_rate(self, batch: Any) -> float:
        objective = self._objective(*(p[:: 1 + len(p) // 512] for p in self._rows([batch])))
        if sum(p.numel() for p in objective.parameters) > 5000:
            raise SettingError("This network is too large for an automatic rate. Pass lr=.")
        curvature = ranks.total(objective.normal_equations(self.beta + torch.inf)[0])[:-1, :-1]
        return sum(ranks.each(len(objective))) / float(torch.linalg.eigvalsh(curvature)[-1])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(without_numpy(checkpoint))  # which `weights_only=True` would refuse
        checkpoint["generator"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Shuffling and dropout draw from the global generator, so a resumed fit takes it over.
        if self.fitting and self.trainer.world_size == 1 and "generator" in checkpoint:
            torch.set_rng_state(checkpoint["generator"].cpu())

    def predict_step(self, batch: Any) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._seen["val"].add(*self.compare(batch), self.descent.annealing.start, self.beta)

    def on_validation_epoch_end(self) -> None:
        with self.together():
            self._report("val")

    def _report(self, split: str) -> None:
        seen, self._seen[split] = self._seen[split], board.Tally()
        if self.quiet or self.trainer.sanity_checking:
            return
        channels = self.channels or board.Channels.of(self.net, seen.sums.shape[1])
        scalars = seen.scalars(split, channels)
        if split == "train":
            scalars |= channels.label("beta", self.beta)
        if self.trainer.state.fn == TrainerFn.FITTING:
            board.publish(self.trainer, scalars, f"{split}_rmse")
        else:  # the ranks already agree on these values; the maximum only tells Lightning so
            self.log_dict(scalars, sync_dist=True, reduce_fx="max")
        self._shown = split, seen, channels
        if split == "train" and self.current_epoch.bit_count() <= 1:
            board.draw_histograms(self.loggers, self.net, self.current_epoch)

    def on_train_end(self) -> None:
        if self._shown and self.trainer.is_global_zero:
            board.draw_histograms(self.loggers, self.net, self.current_epoch)
            board.draw_fit(self.loggers, *self._shown, self.current_epoch)
