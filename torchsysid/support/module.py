"""A module whose sizes and labels are found by `fit`, and still live in its `state_dict`."""

import inspect
import json
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module


class FittedModule(nn.Module):
    """Loading adopts the saved shapes and dtypes, so a fresh instance can load any fit.

    Attributes:
        facts: Whatever fitted state is not a tensor, as JSON values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.facts: dict[str, Any] = {}

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, which subclasses keep under the same names."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def put(self, name: str, value: Tensor, trainable: bool = False) -> None:
        """Store a copy of `value` as a parameter or a buffer, whatever was there before."""
        self._parameters.pop(name, None)
        self._buffers.pop(name, None)
        with torch.inference_mode(False):
            value = value.detach().clone(memory_format=torch.contiguous_format)
            if trainable:
                self._parameters[name] = nn.Parameter(value)
            else:
                self._buffers[name] = value

    def get_extra_state(self) -> Tensor:
        # Bytes rather than a dict: code that clones or moves a state_dict expects only tensors.
        text = json.dumps({"facts": self.facts, "parameters": list(self._parameters)})
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.facts = _decode(state)["facts"]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "_extra_state" in state:
            trainable = _decode(state[prefix + "_extra_state"])["parameters"]
            for name in [name for name in self._buffers if prefix + name not in state]:
                del self._buffers[name]
            for key, saved in state.items():
                name = key.removeprefix(prefix)
                if "." in name or name == "_extra_state":
                    continue
                held = getattr(self, name, saved[None])
                # A parameter that already fits is kept, because an optimiser may refer to it.
                if (held.shape, held.dtype) != (saved.shape, saved.dtype) or (
                    (name in trainable) != (name in self._parameters)
                ):
                    self.put(name, saved.to(held.device), name in trainable)
        super()._load_from_state_dict(state, prefix, *args)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does more than its `forward`. This is `Module.__call__`'s test."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _decode(state: Tensor) -> dict[str, Any]:
    return json.loads(state.numpy(force=True).tobytes())
