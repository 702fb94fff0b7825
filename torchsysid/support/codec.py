"""Settings as JSON values, and back."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from torchsysid.support.module import FittedModule


def encode(value: Any) -> Any:
    """Dataclasses and modules become `{"class": name, **arguments}`; code becomes `None`."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, FittedModule):
        arguments = value.settings()
    elif is_dataclass(value):
        arguments = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, Mapping):
        return {"items": [[key, encode(item)] for key, item in value.items()]}
    elif isinstance(value, list | tuple):
        return [encode(item) for item in value]
    elif isinstance(value, bool | str):
        return value
    elif isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    else:
        return None
    return {"class": type(value).__name__} | {k: encode(v) for k, v in arguments.items()}


def without_numpy(value: Any) -> Any:
    """Nested dicts, lists and tuples with Python's numbers and strings in place of NumPy's."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: without_numpy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy, value))
    return value


def decode(value: Any, classes: Iterable[type]) -> Any:
    """Undo `encode`. Only `classes` are ever constructed."""
    if isinstance(value, list):
        return tuple(decode(item, classes) for item in value)
    if not isinstance(value, dict):
        return value
    if "class" not in value:
        return {key: decode(item, classes) for key, item in value["items"]}
    build = {cls.__name__: cls for cls in classes}[value["class"]]
    return build(**{key: decode(item, classes) for key, item in value.items() if key != "class"})
