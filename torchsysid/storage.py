"""Saving and loading models.

A model file is a NumPy `.npz` archive, whatever its suffix: one array for each entry of the
`state_dict`, and a JSON `header` with the format version and the constructor's arguments.
Nothing in it is pickled, so loading cannot run code.
"""

import json
import os
from typing import Any

import numpy as np
import torch
from torch import nn

from torchsysid import kernels
from torchsysid.data.lags import Lags
from torchsysid.errors import MissingFileError, ModelFileError, SettingError
from torchsysid.models.base import DynamicModel
from torchsysid.models.iv4 import IV4LSSVM
from torchsysid.models.narx import NARX
from torchsysid.models.regressor import RegressorModel
from torchsysid.models.statespace import StateSpace
from torchsysid.regressors.base import FlatMap, Regressor
from torchsysid.regressors.lssvm import LSSVM
from torchsysid.regressors.modal import ModalNetwork
from torchsysid.regressors.rbfn import RBFN
from torchsysid.regressors.svr import SVR
from torchsysid.support.codec import decode, encode
from torchsysid.support.files import replacing

FORMAT, VERSION = "torchsysid", 2
_REGRESSORS = (RBFN, LSSVM, SVR)
_MODELS = (NARX, IV4LSSVM, StateSpace, *_REGRESSORS)
_KERNELS = (kernels.Linear, kernels.Polynomial, kernels.Gaussian, kernels.Sum, kernels.Weighted)
_CLASSES = (*_MODELS, *_KERNELS, kernels.Additive, kernels.Hammerstein, Lags)


def save(model: DynamicModel | Regressor, path: str | os.PathLike[str]) -> None:
    """Write a fitted model, with the summary of its training data that validation needs.

    An earlier file at `path` stays whole until the new one is.
    """
    if type(model) not in _MODELS:
        raise SettingError(
            f"save takes the package's own models, not {type(model).__name__}. Use its state_dict."
        )
    if not _built_in(getattr(getattr(model, "regressor", model), "kernel", None)):
        raise SettingError("save takes the package's own kernels. Use the model's state_dict.")
    if isinstance(model, Regressor):
        model.form()  # refuses an unfitted one
    else:
        model.require_fitted()
        from torchsysid.validation.summary import summarize  # loading does not pay for it

        summarize(model)
    arguments = model.settings()
    if type(model) is NARX and type(model.regressor) not in _REGRESSORS:
        arguments["regressor"] = None
    settings = {"class": type(model).__name__} | {k: encode(v) for k, v in arguments.items()}
    header = json.dumps({"format": FORMAT, "version": VERSION, "model": settings})
    arrays: dict[str, Any] = {k: v.numpy(force=True) for k, v in model.state_dict().items()}
    with replacing(path) as file:
        np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


def _built_in(kernel: Any) -> bool:
    if type(kernel) is kernels.Sum:
        return all(map(_built_in, kernel.terms))
    if type(kernel) is kernels.Weighted:
        return _built_in(kernel.kernel)
    return type(kernel) in _CLASSES or not isinstance(kernel, kernels.Kernel)


def load(path: str | os.PathLike[str], regressor: nn.Module | None = None) -> Any:
    """Read a model, onto the CPU and in the dtype it was saved in.

    Args:
        path: A file written by `save`.
        regressor: If the model was a `NARX` around a module of your own, an instance of it to
            load the weights into.
    """
    settings, arrays = _read(path)
    if own := settings.get("regressor", True) is None:
        settings["regressor"] = regressor
    if own == (regressor is None):
        advice = "a module of your own. Pass one as" if own else "a built-in model. Leave out"
        raise ModelFileError(f"{path} holds {advice} regressor=.")
    try:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            model = decode(settings, _CLASSES)  # a sized RBFN draws weights when it is built
            state = {name: torch.from_numpy(array) for name, array in arrays.items()}
            if regressor is not None:
                for name, held in regressor.eval().state_dict(keep_vars=True).items():
                    held.data = held.data.to("cpu", state[f"regressor.{name}"].dtype)
            model.load_state_dict(state)
        if not _consistent(model):
            raise ValueError("the sizes of its parts disagree")
    except Exception as error:
        raise ModelFileError(f"{path} does not describe a valid model: {error}") from error
    return model


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The constructor's arguments and the arrays."""
    if not os.path.isfile(path):
        raise MissingFileError(f"There is no model file at {path}.")
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(arrays.pop("header").tobytes())
            version = {FORMAT: int(header["version"])}[header["format"]]
            if version <= VERSION:
                return dict(header["model"]), arrays
        except Exception as error:
            raise ModelFileError(f"{path} is not a torchsysid model, or is damaged.") from error
    raise ModelFileError(
        f"{path} has format version {version}, and this release reads up to {VERSION}. "
        "Upgrade torchsysid."
    )


def _consistent(model: RegressorModel | FlatMap) -> bool:
    """Whether all sizes and indices agree. The compiled loops do not check their bounds."""
    if isinstance(model, RegressorModel):
        features, shifts, live, n_u, n_y, n_f = model.wiring()
        n = len(shifts)
        return (
            model.mean.shape == model.std.shape == (n_y + n_u,)
            and 0 <= live <= n
            and (not isinstance(model.regressor, ModalNetwork) or model.regressor.order == live)
            and all(0 <= i < n + n_u for i in features)
            and all(0 <= i < n + n_u + n_f for i in shifts)
            and (
                not isinstance(model.regressor, FlatMap)
                or (
                    _consistent(model.regressor)
                    and model.flat().linear.shape == (len(features), n_f)
                )
            )
        )
    if isinstance(model, ModalNetwork) and not _consistent(model.feedback):
        return False
    flat = model.flat()
    (d, o), (atoms, widest), coordinates = (
        flat.linear.shape,
        flat.centers.shape,
        flat.projection.shape[1],
    )
    parts = *flat.inputs, *flat.outputs, flat.bias, flat.weights, flat.widths, flat.projection
    shapes = [(d,), (d,), (o,), (o,), (o,), (atoms, o), (atoms,), (d, coordinates)]
    return [part.shape for part in parts] == shapes and all(
        min(g[:5]) >= 0
        and g.atoms.stop <= atoms
        and g.coordinates.stop <= coordinates
        and g.size <= widest
        for g in flat.groups
    )
