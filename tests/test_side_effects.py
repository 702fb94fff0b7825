"""Library calls leave the process as they found it."""

import os
from concurrent.futures import ThreadPoolExecutor

import torchsysid as tsi

EVERYTHING = """
import logging, os, random, signal, sys, warnings
import numpy as np, torch

def snapshot():
    return {
        "torch seed": torch.get_rng_state().tolist(),
        "numpy seed": np.random.get_state()[1].tolist(),
        "python seed": random.getstate(),
        "torch": (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(),
                  torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "signals": [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)],
        "files": os.listdir(),
        **os.environ,
    }

before = snapshot()
import torchsysid as tsi
from torchsysid.data import plants

data, lags = plants.output_error(200)[0], tsi.Lags(2, [0])
for regressor in (tsi.RBFN(epochs=3), tsi.RBFN(optimizer="gd", epochs=3), tsi.SVR(), tsi.LSSVM()):
    model = tsi.NARX(regressor, lags).fit(data)
level, filters = logging.getLogger("lightning.pytorch").level, list(warnings.filters)
for model in (tsi.IV4LSSVM(lags=lags), tsi.StateSpace(2, 2, epochs=2)):
    model = tsi.refine(model.fit(data), data, epochs=2)
    tsi.save(model, "model.pt")
    tsi.load("model.pt").simulate(data.u), model.predict(data, 2), os.remove("model.pt")
after = snapshot()
assert before == after, [key for key in before | after if before.get(key) != after.get(key)]
assert level == logging.getLogger("lightning.pytorch").level == logging.INFO
"""


def test_nothing_is_printed_written_or_changed_even_inside_a_slurm_job(run_python, tmp_path):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTORCH", "TORCH", "KMP"))}
    slurm = {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job"}
    done = run_python("-c", EVERYTHING, cwd=tmp_path, env=kept | slurm)
    assert done.stdout + done.stderr == ""


def test_a_fit_can_run_outside_the_main_thread(fitted_kind, tanh_plant):
    model, data = tsi.NARX(tsi.RBFN(n_centers=4, epochs=15), tsi.Lags(2, 2)), tanh_plant()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.fit, data).result()
    assert model.predict(data).allclose(fitted_kind("rbfn").predict(data))
