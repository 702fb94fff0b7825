"""Ending a training run with a finished model, in memory and in its checkpoints.

A finished model holds a summary of its training data, for bands, the baseline and the range
check. The summary depends on the weights and costs far more than an epoch, so checkpoints are
written without it, and those that the run keeps are given it at the end.
"""

import copy
import warnings
from typing import Any, ClassVar

from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn

from torchsysid.data.record import IOData
from torchsysid.models.base import DynamicModel
from torchsysid.models.stored_summary import StoredSummary
from torchsysid.training.arla import ARLA
from torchsysid.validation.summary import summarize

# A checkpoint's key for the finished model. Resuming needs the unfinished one, to be exact.
FINISHED = "finished_state_dict"


class ModelTraining(ARLA):
    """What the modules that train a dynamic model share.

    Attributes:
        model_name: The attribute that holds the dynamic model.
    """

    model_name: ClassVar[str]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._records: list[IOData] = []

    @property
    def _model(self) -> DynamicModel:
        return getattr(self, self.model_name)

    def conclude(self, model: DynamicModel, beta: Tensor) -> None:
        """Do to `model`, which was trained to the cut-off `beta`, what ends a `fit`."""
        raise NotImplementedError

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._records:  # an earlier summary does not describe the weights to come
            self._model.summary, self._model.recordings = StoredSummary(), list(self._records)

    def on_fit_end(self) -> None:
        self.conclude(self._model.eval(), self.beta)
        self._finish_checkpoints()

    def _finish_checkpoints(self) -> None:
        self.trainer.strategy.barrier()  # every rank has read the best checkpoint by now
        if self.trainer.is_global_zero:
            for path in self._kept_checkpoints():
                try:
                    self._finish_checkpoint(path)
                except Exception as error:  # the trained model must outlive any fault in a file
                    message = f"The checkpoint {path} is left without a summary: {error}"
                    warnings.warn(message, stacklevel=1)
        self.trainer.strategy.barrier()

    def _kept_checkpoints(self) -> list[str]:
        """The best, the last and the top k; not every epoch's, whose number has no bound."""
        paths = set()
        for saver in self.trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint):
                paths |= {saver.best_model_path, saver.last_model_path}
                if saver.save_top_k > 0:
                    paths |= saver.best_k_models.keys()
        return sorted(path for path in paths if path)

    def _finish_checkpoint(self, path: str) -> None:
        files = self.trainer.strategy.checkpoint_io
        checkpoint = files.load_checkpoint(path, weights_only=True)
        if FINISHED in checkpoint:
            return
        state = checkpoint["state_dict"]
        parts = copy.deepcopy(nn.ModuleDict({self.model_name: self._model, "net": self.net}))
        parts.load_state_dict(state, strict=False)
        model = getattr(parts, self.model_name)
        self.conclude(model, state["descent.annealing.beta"])
        summarize(model)
        checkpoint[FINISHED] = dict(parts.state_dict())
        files.save_checkpoint(checkpoint, path)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if not self.fitting and FINISHED in checkpoint:
            checkpoint["state_dict"] = checkpoint["state_dict"] | checkpoint[FINISHED]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Outside a fit, with the model's summary: this is how `ddp_spawn` returns the model."""
        if not self.fitting:
            summarize(self._model)
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Outside a fit, the model is left in evaluation mode, as it is after one."""
        result = super().load_state_dict(*args, **kwargs)
        if not self.fitting:
            self._model.eval()
        return result
