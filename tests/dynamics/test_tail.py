"""Dynamic models with a polynomial tail: they extrapolate, and they may diverge."""

from functools import cache

import numpy as np
import pytest
import torch

import torchsysid as tsi
from torchsysid.dynamics.runs import free_run
from torchsysid.errors import DivergenceError

from ..export.zoo import spring

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MODELS = {
    "modal": lambda: tsi.StateSpace(2, 0, projection=1, channels=1, tail=3, epochs=10),
    "dense": lambda: tsi.StateSpace(2, 0, projection=1, tail=3, epochs=10),
    "narx": lambda: tsi.NARX(tsi.RBFN(n_centers=0, tail=3, epochs=30), tsi.Lags(2, 1)),
    "gaussians": lambda: tsi.StateSpace(2, 5, projection=1, channels=1, epochs=10),
    "integrator": lambda: tsi.StateSpace(3, 0, projection=1, tail=2, integrator=True, epochs=3),
}
each_tail = pytest.mark.parametrize("name", ["modal", "dense", "narx"])


def magnified(factor):
    """A record of a plant that is linear at amplitudes at which the spring's equation diverges."""
    data = spring(200, 1)
    return data.with_signals(factor * data.u, factor * data.y)


@cache
def fitted(name):
    return MODELS[name]().fit(spring(500, 0))


@each_tail
def test_it_follows_a_hardening_spring_at_a_larger_amplitude(name, free_run_nrmse):
    louder = spring(500, 1, amplitude=2.5)
    assert free_run_nrmse(fitted(name), louder) < 0.03
    assert free_run_nrmse(fitted("gaussians"), louder) > 0.1


@each_tail
def test_a_run_that_diverges_raises_the_usual_error(name):
    model, data = fitted(name), magnified(100)
    for call in (
        lambda: model.simulate(data.u),
        lambda: model.simulate(data, data.y[:20]),
        lambda: model.simulate(data, data.y[:20], compiled=False),
        lambda: model.predict(data, steps=10),
        lambda: model.estimator().initial_state(data),
        lambda: tsi.validation.bands(model, data.u, data.y[:20]),
        lambda: tsi.update(model, data),
    ):
        with pytest.raises(DivergenceError):
            call()


def test_a_state_that_overflows_is_refused_and_a_guarded_run_from_it_is_infinite():
    model, data = fitted("modal"), magnified(100)
    with pytest.raises(DivergenceError, match="state's estimate"):
        model.initial_state(data[:50])
    assert np.isinf(free_run(model, data.u, data.y[:50])).all()


@pytest.mark.parametrize("name", ["modal", "dense", "narx", "integrator"])
def test_validate_reports_a_divergence(name):
    report = tsi.validate(fitted(name), magnified(100))
    assert report.findings[0].grade == "bad" and "diverge" in str(report)


@pytest.mark.parametrize("train", [tsi.update, lambda *given: tsi.refine(*given, epochs=3)])
def test_training_on_data_that_makes_it_diverge_gives_a_model_that_does_not(train):
    model, data = fitted("modal"), magnified(8)
    with pytest.raises(DivergenceError):
        model.simulate(data, data.y[:20])
    with torch.no_grad():
        assert train(model, data).simulate(data, data.y[:20]).isfinite().all()
