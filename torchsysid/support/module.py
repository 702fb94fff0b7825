"""A module whose sizes and labels are found by `fit`, and still live in its `state_dict`."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from torchsysid.errors import SettingError

_REGISTERS = ("_parameters", "_buffers", "_modules")  # the dicts in which a module keeps its parts


class FittedModule(nn.Module):
    """Loading adopts the saved shapes and dtypes, so a fresh instance can load any fit.

    A fit that was made under another `structure` is refused.
    """

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, which subclasses keep under the same names."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def rebuilt(self, **changes: Any) -> Self:
        """A new instance with some other settings, and this one's fit."""
        other = type(self)(**self.settings() | changes)
        other.load_state_dict(self.state_dict())
        return other

    def export_facts(self) -> dict[str, Any]:
        """Whatever fitted state is not a tensor, as the JSON values that files hold."""
        return {}

    def import_facts(self, facts: dict[str, Any]) -> None:
        """The inverse of `export_facts`."""

    def structure(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        """The settings, as JSON values, without which a fit with these `facts` has no meaning."""
        return {}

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
        facts = self.export_facts()
        extra = {"facts": facts, "parameters": list(self._parameters)}
        text = json.dumps(extra | {"structure": self.structure(facts)}, default=np.generic.item)
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.import_facts(_decode(state)["facts"])

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As for any module, but one that fails changes nothing."""
        before = Snapshot(self)
        try:
            return super().load_state_dict(*args, **kwargs)
        except BaseException:
            before.restore()
            raise

    def _require_structure(self, extra: dict[str, Any]) -> None:
        saved = extra.get("structure", {})  # release 0.1.0 wrote none
        for name, own in self.structure(extra["facts"]).items():
            if saved.get(name, own) != own:
                raise SettingError(
                    f"The state_dict is of a model with {name} {saved[name]}, but this one has "
                    f"{own}. Build it with the same settings, or use tsi.save and tsi.load."
                )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "_extra_state" in state:
            extra = _decode(state[prefix + "_extra_state"])
            self._require_structure(extra)
            trainable = extra["parameters"]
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
                    if isinstance(held, nn.Parameter) and not held.requires_grad:
                        getattr(self, name).requires_grad_(False)
            # In the saved order, which a Jacobian's columns and an optimiser's state follow.
            for name in [name for name in trainable if name in self._parameters]:
                self._parameters[name] = self._parameters.pop(name)
        super()._load_from_state_dict(state, prefix, *args)


class Snapshot:
    """A module's attributes and tensors, and those of its submodules, as they are now."""

    def __init__(self, root: nn.Module) -> None:
        self._attributes = [
            (m, vars(m) | {name: dict(vars(m)[name]) for name in _REGISTERS})
            for m in root.modules()
        ]
        tensors = [t for t in (*root.parameters(), *root.buffers()) if not nn.parameter.is_lazy(t)]
        self._values = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def restore(self) -> None:
        """Put them back. The tensors stay the same objects, which an optimiser may refer to."""
        for module, attributes in self._attributes:
            vars(module).update(attributes)
        for tensor, value in self._values:
            tensor.data = tensor.data.to(value).copy_(value)


def in_precision_of[M: nn.Module](like: nn.Module, module: M) -> M:
    """`module`, with each tensor in the dtype that `like` has for it. The dtypes may be mixed."""
    dtypes = {name: held.dtype for name, held in like.state_dict(keep_vars=True).items()}
    for name, held in module.state_dict(keep_vars=True).items():
        if held.is_floating_point():
            held.data = held.data.to(dtypes.get(name, held.dtype))
    return module


def package_class(module: nn.Module) -> str:
    """The name of the nearest of this package's classes that `module` derives from."""
    ours = (cls for cls in type(module).__mro__ if cls.__module__.startswith("torchsysid."))
    return next((cls.__name__ for cls in ours), "(own module)")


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
