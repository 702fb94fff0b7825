import numpy as np
import pytest
import torch
from scipy import signal

import torchsysid as tsi
from torchsysid.estimation.distilling import LENGTH, Average
from torchsysid.metrics import rms
from torchsysid.selection.candidate import Candidate
from torchsysid.selection.delays import dead_times
from torchsysid.selection.families import STATE_SPACE
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.members import members_to_average
from torchsysid.selection.recipe import Recipe
from torchsysid.selection.sweep import Sweep
from torchsysid.selection.variations import MOVES


def numbered(u):
    """A record whose output is the sample's number."""
    return tsi.IOData(u=u, y=np.arange(len(u)))


def numbers(fold):
    held = np.concatenate([record.y[a:b, 0] for record, a, b in fold.held]).astype(int)
    return np.concatenate([piece.y[:, 0] for piece in fold.train]).astype(int), held


@pytest.mark.parametrize("samples", [24, 1001, 30_000])
def test_nothing_is_both_trained_on_and_held_out(samples):
    holdout = Holdout.of([numbered(np.random.default_rng(0).normal(size=samples))], None)
    for train, held in map(numbers, holdout.folds):
        assert sorted([*train, *held]) == list(range(samples))


def test_repeats_of_a_held_out_stretch_are_held_out_too():
    u = np.tile(np.random.default_rng(0).normal(size=700), 5)
    folds = Holdout.of([numbered(u)], None).folds
    assert len(folds) == 4
    for train, held in map(numbers, folds):
        assert not {*(train % 700)} & {*(held % 700)}


def test_dead_time_of_each_input():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(1500, 3))
    y = signal.lfilter([0] * 9 + [1], [1, -0.7], u[:, 0] ** 2)
    y += signal.lfilter([0, 0, 1], [1, -0.7], u[:, 1]) + 0.1 * rng.normal(size=1500)
    assert dead_times([tsi.IOData(u=u, y=y)], 30) == (9, 2, 0)


@pytest.mark.parametrize(
    ("move", "tolerance"), [("add centres", 1e-12), ("add state", 1e-12), ("add direction", 0.05)]
)
def test_a_move_keeps_what_was_learnt(move, tolerance, tanh_plant):
    data = tanh_plant()
    model = tsi.StateSpace(2, 3, projection=1, epochs=5).fit(data)
    before, size = model.simulate(data), sum(p.numel() for p in model.parameters())
    recipe = MOVES[move].recipe(Recipe(STATE_SPACE, 2, (0,), size=3, projection=1))
    with torch.no_grad():
        moved = MOVES[move].model(model, [data], recipe, np.random.default_rng(0))
    assert sum(p.numel() for p in moved.parameters()) > size
    assert (moved.simulate(data) - before).abs().max() < max(tolerance, 1e-7)


def candidates(errors):
    recipe = Recipe(STATE_SPACE, 1, (0,))
    return [Candidate(recipe, 0, rmse=rms(e), score=np.log(rms(e)[0]), errors=e) for e in errors]


def test_candidates_are_averaged_only_where_that_helps():
    independent = np.random.default_rng(0).normal(size=(4, 1000, 1))
    assert len(members_to_average(candidates(independent))) == 4
    assert len(members_to_average(candidates(independent[0] + 0.01 * independent))) == 1


def test_an_average_follows_the_majority_on_inputs_like_the_data(tanh_plant, fitted_kind):
    data, good = tanh_plant(), fitted_kind("rbfn")
    poor = tsi.NARX(tsi.RBFN(n_centers=0, epochs=0), tsi.Lags(y=1, u=1)).fit(data)
    models, rng = [good, poor, good, good], np.random.default_rng(0)
    (record,), distances = Average.of(models, [data], 20, 1, rng)
    assert np.isin(record.u, data.u).all()
    torch.testing.assert_close(record.y[-LENGTH:], good.simulate(record, record.y[:-LENGTH]))
    assert distances.argmax() == 1


def test_an_integrator_stays_exact_and_carries_beyond_the_recorded_range():
    def slide(seed, push):
        u = np.repeat(np.random.default_rng(seed).uniform(-1, 1, 60), 10) + push
        return tsi.IOData(u=u, y=signal.lfilter([0, 0, 0.1], [1, -1.8, 0.8], np.tanh(u)))

    model = tsi.StateSpace(2, 6, integrator=True).fit(slide(0, 0.0))
    test = slide(1, 0.0)
    far = test.y + 100 * test.y.std()
    run = model.simulate(test.u, test.y[:20])
    state = model.initial_state(test[:20])
    assert (model.linearize([0.0], state).poles - 1).abs().min() < 1e-12
    assert tsi.nrmse(test.y[20:], run) < 0.02
    assert tsi.nrmse(far[20:], model.simulate(test.u, far[:20])) < 0.05


def test_a_sweep_singles_out_a_model_that_parts_from_its_rivals(tanh_plant, fitted_kind):
    holdout, good = Holdout.of([tanh_plant(3000)], None), fitted_kind("rbfn")
    rivals = [
        Candidate(Recipe(STATE_SPACE, order, (0,)), 0, [good], np.array([0.01]), score=0.0)
        for order in (1, 2, 3)
    ]
    linear = tsi.NARX(tsi.RBFN(n_centers=0, epochs=0), tsi.Lags(y=1, u=1)).fit(tanh_plant())
    assert Sweep(rivals, holdout).odd(linear) and not Sweep(rivals, holdout).odd(good)
    assert not Sweep(rivals[:2], holdout).odd(linear)
