"""A small plant, and one quick recipe for every kind of dynamic model."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits
from torch import nn

import torchsysid as tsi
from torchsysid.kernels import Gaussian, Linear

LAGS = tsi.Lags(y=2, u=2)
KERNEL = Linear() + Gaussian(3.0)

# `make quick` leaves out each test whose id holds one of these, or that is marked `slow` itself.
SLOW = (
    # Whole searches.
    "tests/selection/test_identify.py",
    "tests/selection/test_hard_records.py",
    "tests/test_cli.py",
    "test_identify_keeps_the_pulses",
    # The scripts, and the manual's examples.
    "tests/scripts/",
    "tests/solvers/test_benchmark.py",
    "test_examples_run",
    # Further Python processes, each of which imports torch.
    "tests/test_side_effects.py",
    "tests/training/test_ranks.py",
    "test_ddp_spawn",
    "test_sigterm",
    "test_a_new_process",
    "test_a_change_to_a_helper",
    "import_no_heavy_library",
    "test_importing_loads_no_optional_library",
    # Many fits.
    "tests/dynamics/test_disturbances.py",
    "tests/dynamics/test_tail.py",
    "tests/dynamics/test_refinement.py",
    "tests/export/test_estimator.py",
    "tests/solvers/test_refined_iv.py",
    "update.py",
    "tests/dynamics/test_awkward_data.py",
    "test_a_90_percent_band_covers",
    "test_with_no_settings_it_nears",
)

# Tests that would check nothing on the one thread that `make test` gives each process.
THREADED = ("tests/solvers/test_threads.py", "tests/test_side_effects.py", "shared_among_threads")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if any(part in item.nodeid for part in SLOW):
            item.add_marker(pytest.mark.slow)


class OwnModule(nn.Module):
    """A user's network: linear, plus a few tanh units."""

    def __init__(self, features, outputs):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.skip = nn.Linear(features, outputs)
            self.hidden = nn.Sequential(nn.Linear(features, 3), nn.Tanh(), nn.Linear(3, outputs))
        self.double()

    def forward(self, x):
        return self.skip(x) + self.hidden(x)


def _own(data, lags):
    first = data[0] if isinstance(data, list) else data
    features = len(lags.taps(first.output_names, first.input_names))
    return tsi.NARX(OwnModule(features, first.n_y), lags)


_BLANKS = {
    "rbfn": lambda _, lags: tsi.NARX(tsi.RBFN(n_centers=4, epochs=15), lags),
    "lssvm": lambda _, lags: tsi.NARX(tsi.LSSVM(KERNEL, gamma=100), lags),
    "svr": lambda _, lags: tsi.NARX(tsi.SVR(KERNEL), lags),
    "own": _own,
    "iv4": lambda _, lags: tsi.IV4LSSVM(KERNEL, lags, gamma=100, gamma_ls=100),
    "statespace": lambda *_: tsi.StateSpace(2, 3, projection=2, epochs=5),
    "modal": lambda *_: tsi.StateSpace(2, 3, projection=1, channels=1, tail=3, epochs=5),
    "refined": lambda _, lags: tsi.NARX(tsi.LSSVM(KERNEL, gamma=100, max_rank=30), lags),
}


class Kind:
    """Builds and fits one kind of model."""

    def __init__(self, name):
        self.name = name

    def blank(self, data, lags=LAGS):
        return _BLANKS[self.name](data, lags)

    def fit(self, data, lags=LAGS):
        model = self.blank(data, lags).fit(data)
        return tsi.refine(model, data, epochs=5) if self.name == "refined" else model

    def load(self, path):
        return tsi.load(path, OwnModule(4, 1)) if self.name == "own" else tsi.load(path)


def _plant(samples=300, seed=0, noise=0.01):
    rng = np.random.default_rng(seed)
    u, y = rng.uniform(-1, 1, samples), np.zeros(samples)
    for k in range(2, samples):
        y[k] = 0.9 * y[k - 1] - 0.3 * y[k - 2] + np.tanh(u[k - 1])
    y += noise * rng.normal(size=samples)
    return tsi.IOData(u=u, y=y, dt=0.1, inputs=["valve"], outputs=["level"])


@cache
def _fitted(name):
    return Kind(name).fit(_plant())


@pytest.fixture(scope="session")
def tanh_plant():
    """`(samples, seed, noise) -> IOData` of a second-order plant behind a saturating valve."""
    return _plant


@pytest.fixture(params=list(_BLANKS))
def each_kind(request):
    return Kind(request.param)


@pytest.fixture
def each_model(each_kind):
    """Every kind of model, fitted once to `tanh_plant()`. Tests must not change it."""
    return _fitted(each_kind.name)


@pytest.fixture(scope="session")
def fitted_kind():
    """`name -> model`, as in `each_model`."""
    return _fitted


@pytest.fixture(scope="session")
def free_run_nrmse():
    def score(model, data, start=10):
        return float(tsi.nrmse(data.y[start:], model.simulate(data, data.y[:start]).detach()).max())

    return score


@pytest.fixture(scope="session")
def run_python():
    """Run the interpreter on some arguments, and require it to succeed."""

    def run(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(autouse=True)
def _several_threads(request):
    """Two threads in every library, and in child processes, for the tests in `THREADED`."""
    if not any(part in request.node.nodeid for part in THREADED):
        yield
        return
    before = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(2, user_api="blas"):
        for library in ("OMP", "OPENBLAS", "MKL"):
            patch.setenv(f"{library}_NUM_THREADS", "2")
        torch.set_num_threads(2)
        yield
        torch.set_num_threads(before)


@pytest.fixture
def seeded_torch():
    """Seed torch's global generator for one test."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def quiet_trainer(tmp_path, seeded_torch):
    """`(epochs, **flags) ->` a user's Trainer that writes only what it is asked to."""
    import lightning

    def build(epochs, **flags):
        off = ("logger", "enable_progress_bar", "enable_model_summary")
        savers = (type(c).__name__ == "ModelCheckpoint" for c in flags.get("callbacks", ()))
        flags = dict.fromkeys(off, False) | {"enable_checkpointing": any(savers)} | flags
        return lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, default_root_dir=tmp_path, **flags
        )

    return build


@pytest.fixture
def loopback(monkeypatch):
    """Keep the traffic between ranks on this machine, with one thread for each."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
