"""Fits a set of models, in one process or in two that hold uneven shares of the data."""

import sys
from contextlib import nullcontext

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.kernels import Gaussian, Linear

KERNEL, LAGS = Linear() + Gaussian(2.0), tsi.Lags(1, 1)


def recording(samples, seed):
    return plants.coupled(np.random.default_rng(seed).uniform(-0.6, 0.6, (samples, 2)), 0.02, seed)


def by_fit(records):
    lssvm = tsi.NARX(tsi.LSSVM(KERNEL, 100, max_rank=40), LAGS).fit(records)
    rbfn = tsi.NARX(tsi.RBFN(n_centers=4, epochs=10), LAGS).fit(records)
    models = {
        "lssvm": lssvm,
        "rbfn": rbfn,
        "tuned lssvm": tsi.NARX(tsi.LSSVM(max_rank=30), LAGS).fit(records),
        "dense lssvm": tsi.NARX(tsi.LSSVM(KERNEL, 100, solver="dense"), LAGS).fit(records),
        "iv4": tsi.IV4LSSVM(KERNEL, LAGS, 100, 100, max_rank=40).fit(records),
        "tuned iv4": tsi.IV4LSSVM(KERNEL, LAGS, max_rank=30).fit(records),
        "svr": tsi.NARX(tsi.SVR(tol=1e-8), LAGS).fit(records),
        "rbfn by gd": tsi.NARX(tsi.RBFN(n_centers=4, epochs=5, optimizer="gd"), LAGS).fit(records),
        "refined lssvm": tsi.refine(lssvm, records, epochs=4),
        "refined rbfn": tsi.refine(rbfn, records, epochs=4),
        "disturbed rbfn": tsi.refine(rbfn, records, epochs=4, noise=1),
        "state space": tsi.StateSpace(2, 0, epochs=4).fit(records),
    }
    return {name: model.predict(recording(50, 9), 5) for name, model in models.items()}


def by_trainer(optimizer, devices, batch_size=200):
    data = recording(200, 0)
    X, Y = torch.cat([data.y[:-1], data.u[:-1]], 1), data.y[1:]
    net = tsi.RBFN(n_centers=4) if optimizer == "lm" else tsi.RBFN.from_svr(X, Y, 1, 0.2, 1.25)
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "use_distributed_sampler")
    flags = {"accelerator": "cpu", "devices": devices, **dict.fromkeys(off, False)}
    trainer = lightning.Trainer(max_epochs=8, **flags)
    share = [slice(47), slice(47, None)][trainer.global_rank] if devices == 2 else slice(None)
    loader = DataLoader(TensorDataset(X[share], Y[share]), batch_size)
    trainer.fit(tsi.ARLA(net, optimizer), loader, loader)
    return {
        f"ARLA {optimizer}": net(X).detach(),
        f"{optimizer} loss": trainer.callback_metrics["val_loss"],
    }


def by_windows(devices):
    """Each epoch is one step on all 12 windows, however they are shared."""
    model = tsi.NARX(tsi.RBFN(n_centers=4, epochs=3), LAGS)
    flags = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", devices=devices, **flags)
    trainer.fit(tsi.FreeRun(model), tsi.Windows(recording(120, 0), length=10, stride=10))
    return {"windows": model.predict(recording(50, 9), 5)}


def results(devices):
    found = by_trainer("lm", devices) | by_trainer("gd", devices) | by_windows(devices)
    records = [recording(samples, seed) for seed, samples in enumerate((60, 230, 110))]
    records[1].y[50], records[2].u[30] = torch.nan, torch.nan
    if devices == 2:
        records = [records[:1], records[1:]][torch.distributed.get_rank()]
    with tsi.across_ranks() if devices == 2 else nullcontext():
        return found | by_fit(records)


if __name__ == "__main__":
    outcome = results(devices=2)
    with pytest.raises(ValueError, match=r"\[2, 4\] batches"):
        by_trainer("lm", 2, batch_size=40)
    torch.save(outcome, f"{sys.argv[1]}/{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
