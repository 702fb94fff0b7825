"""The Trainer inside a library call, when things around it go wrong."""

import errno
import signal
import subprocess
import sys

import lightning
import pytest
import torch
from lightning.pytorch.trainer.connectors import callback_connector
from tensorboard.summary.writer.record_writer import RecordWriter

import torchsysid as tsi


def blank():
    return tsi.NARX(tsi.RBFN(n_centers=4, epochs=15), tsi.Lags(2, 2))


TERMINATED = """
import os, signal, sys, torchsysid as tsi
from torchsysid.data import plants

hook = getattr(tsi.ARLA, sys.argv[1])
def terminated(*args):
    os.kill(os.getpid(), signal.SIGTERM)
    return hook(*args)
setattr(tsi.ARLA, sys.argv[1], terminated)
tsi.NARX(tsi.RBFN(n_centers=2, epochs=3), tsi.Lags(2, 2)).fit(plants.output_error(100)[0])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signal to catch")
@pytest.mark.parametrize("moment", ["on_train_epoch_start", "on_train_end"])
def test_sigterm_gives_status_143(moment):
    done = subprocess.run([sys.executable, "-c", TERMINATED, moment], timeout=600)
    assert done.returncode == 128 + signal.SIGTERM


def test_a_log_that_cannot_be_opened_costs_only_a_warning(fitted_kind, tanh_plant, tmp_path):
    (tmp_path / "taken").touch()
    data = tanh_plant()
    with pytest.warns(UserWarning, match="without the TensorBoard log in .*taken") as caught:
        model = blank().fit(data, validation=data, log_dir=tmp_path / "taken")
        tsi.refine(model, data, epochs=2, log_dir=tmp_path / "taken" / "below")
    assert len(caught) == 2
    assert model.predict(data).equal(fitted_kind("rbfn").predict(data))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("room", [0, 10, 60])
def test_a_disk_that_fills_up_costs_only_a_warning(
    room, fitted_kind, tanh_plant, tmp_path, monkeypatch
):
    written = []

    def write(self, event):
        if len(written) == room:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(event)

    monkeypatch.setattr(RecordWriter, "write", write)
    data = tanh_plant()
    with pytest.warns(UserWarning, match=f"{tmp_path.name}.*No space left"):
        model = blank().fit(data, log_dir=tmp_path)
    assert model.predict(data).equal(fitted_kind("rbfn").predict(data))


def test_other_packages_callbacks_are_not_called(tanh_plant, monkeypatch):
    class Foreign(lightning.Callback):
        def setup(self, *args, **kwargs):
            pytest.fail("A library call ran another package's callback.")

    monkeypatch.setattr(callback_connector, "_load_external_callbacks", lambda _: [Foreign()])
    assert blank().fit(tanh_plant(60)).info["epochs"] > 0


def test_autocast_does_not_change_the_fit_of_a_float32_module(tanh_plant, seeded_torch):
    data, models = tanh_plant(100), [tsi.NARX(torch.nn.Linear(4, 1), tsi.Lags(2, 2)) for _ in "ab"]
    models[1].load_state_dict(models[0].state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        models[0].fit(data)
    assert models[0].predict(data).equal(models[1].fit(data).predict(data))
