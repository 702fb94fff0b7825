"""The search on structures: many modes, hard springs, and tests at several levels."""

from pathlib import Path

import numpy as np
import pytest
from scipy.signal import butter, lfilter, sosfilt

import torchsysid as tsi
from torchsysid.estimation.brief import train_briefly
from torchsysid.estimation.centers import with_centers
from torchsysid.estimation.resizing import Shape
from torchsysid.linear import modal
from torchsysid.selection.candidate import Candidate
from torchsysid.selection.choice import tail_does_most, tail_is_supported
from torchsysid.selection.families import FED_BACK, LINEAR_STATES
from torchsysid.selection.from_linear import on_quietest_data
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.recipe import Recipe


@pytest.fixture
def structures(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    import structures

    return structures


@pytest.mark.slow
def test_the_search_finds_many_oversampled_modes_and_stops(structures):
    plant = structures.Modes(0, order=18, oversampling=10, n_u=2, n_y=2)
    model = tsi.identify(plant.record(20_000))
    assert (model.order, model.info["stopped"]) == (18, "only noise is left")
    frequency, damping = plant.mode_errors(model)
    assert frequency < 0.001 and damping < 0.1
    assert structures.run_error(model, plant.record(10_000), 3000) < 0.011


@pytest.mark.slow
def test_a_hard_spring_holds_beyond_the_data_unless_the_tail_is_pinned(structures):
    plant = structures.Chain(3, masses=2)
    train, loud = plant.record(3000), plant.record(amplitude=1.5)
    model = tsi.identify(train, effort=0.2, family="statespace")
    assert model.tail == 3 and structures.run_error(model, loud, 50) < 0.05
    without = tsi.identify(train, effort=0.05, family="statespace", tail=0)
    assert not any("tail" in row["structure"] for row in without.info["candidates"])


def test_a_tail_must_win_at_the_largest_amplitudes():
    held = np.linspace(-1, 1, 200)[:, None]
    plain = Candidate(Recipe(FED_BACK, 2, (0,)), 0, errors=np.full_like(held, 0.1))
    for at_the_ends, supported in ((0.05, True), (0.12, False)):
        errors = np.where(abs(held) > 0.8, at_the_ends, 0.01)
        tailed = Candidate(Recipe(FED_BACK, 2, (0,), tail=3), 0, errors=errors)
        assert tail_is_supported(tailed, [tailed, plain], held) == supported


def test_a_model_is_spared_averaging_only_if_its_tail_does_most_of_the_work():
    def candidate(family, error, **shape):
        return Candidate(Recipe(family, 2, (0,), **shape), 0, rmse=np.array([error]))

    best, linear = candidate(FED_BACK, 0.1, size=4, tail=3), candidate(LINEAR_STATES, 0.5)
    assert tail_does_most(best, [best, linear, candidate(FED_BACK, 0.12, tail=3)])
    assert not tail_does_most(best, [best, linear, candidate(FED_BACK, 0.3, tail=3)])


def resonances(u, angles):
    return sum(
        lfilter([0, np.sin(a)], np.poly(0.98 * np.exp([1j * a, -1j * a])), u) for a in angles
    )


def test_the_quietest_data_shows_the_modes_that_distortion_hides():
    rng, angles = np.random.default_rng(0), [0.3, 0.6, 1.0, 1.5, 2.0]
    records = []
    for level in (0.1, 1.0):
        u = level * rng.normal(size=4000)
        y = resonances(u, angles)
        records.append(tsi.IOData(u=u, y=y + level**2 * 3 * rng.normal(size=len(u))))
    models = [tsi.StateSpace(2, 0).fit(records)]
    linear = Candidate(Recipe(LINEAR_STATES, 2, (0,)), 0, models, np.array([0.5]))
    quiet = on_quietest_data(linear, Holdout.of(records, None), [2, 6, 10, 16])
    poles = np.linalg.eigvals(quiet.models[0].regressor.core().A)
    assert quiet.recipe.order == 10
    assert np.sort(np.angle(poles))[5:] == pytest.approx(angles, abs=0.005)
    assert on_quietest_data(linear, Holdout.of(records[:1], None), [2, 6]) is linear
    idle = tsi.IOData(u=1e-3 * rng.normal(size=4000), y=rng.normal(size=4000))
    assert on_quietest_data(linear, Holdout.of([idle, records[1]], None), [2, 6]) is linear


def test_feedback_damps_the_modes_that_the_input_does_not_reach():
    rng = np.random.default_rng(0)
    u = sosfilt(butter(10, 0.15, output="sos"), rng.normal(size=3000))
    data = tsi.IOData(u=u, y=resonances(u, [0.3]) + rng.normal(0, 0.1, len(u)))
    linear = tsi.StateSpace(4, 0).fit(data)
    A, B, C, D = linear.regressor.core()
    turns = [[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in (0.3, 2.0)]
    A = modal.block_diagonal(np.vstack(turns) * [[0.98], [0.98], [1.0], [1.0]])
    linear.regressor.set_core(modal.System(A, B * [[1], [1], [0.01], [0.01]], C, D))
    model = with_centers(linear, [data], Shape(2, 1, 1), rng)
    train_briefly(model, [data], 30, 1.0)
    radii = modal.radii(modal.block_rows(model.regressor.core().A))
    assert radii[0] == pytest.approx(0.98, abs=0.005) and radii[2] < 0.95
