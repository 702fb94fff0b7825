"""State-space models in modal form, beyond what `test_contract.py` asks of every model."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.dynamics.modal import ModalTransition
from torchsysid.dynamics.transition import NO_GAIN, Correction
from torchsysid.errors import ModelFileError, SettingError
from torchsysid.estimation import resizing
from torchsysid.estimation.centers import DENSE_ORDER
from torchsysid.export.formula import Formula
from torchsysid.regressors.modal import ModalNetwork
from torchsysid.training.objective import assign, flatten

from ..export.zoo import TRAIN, case, mimo
from ..fixtures import format1
from ..linear.systems import piece_of, resonance, system_of
from ..test_storage import rewrite

# Both have an odd order, two inputs and two outputs, in very different units.
each_zoo_model = pytest.mark.parametrize("name", ["linear state space", "modal"])
NO_CUTOFF = np.full(2, np.inf)


@pytest.fixture
def model():
    """With centres, a tail, two channels and a dead time."""
    return copy.deepcopy(case("modal").model)


def points_for(net):
    return torch.from_numpy(np.random.default_rng(0).normal(size=(50, len(net.x_shift))))


def jacobian_by_differences(transition, state, run):
    """Of the outputs of `run(transition, state)`, in the parameters and the live states."""
    origin, live, step = flatten(transition.parameters), transition.live, 1e-6

    def outputs(nudge):
        assign(transition.parameters, origin + torch.from_numpy(nudge[:-live]))
        first = state + np.pad(nudge[-live:], (0, len(state) - live))
        return run(transition.refreshed(), first).ravel()

    nudges = step * np.eye(len(origin) + live)
    return np.array([outputs(d) - outputs(-d) for d in nudges]).T / (2 * step)


@pytest.mark.parametrize("feedback", [False, True])
@pytest.mark.parametrize(
    "frozen", [(), ("state_rows",), ("output_rows", "feedback.centers"), ("channels",)], ids=str
)
def test_each_column_of_the_jacobian_equals_finite_differences(model, frozen, feedback):
    for name in frozen:
        model.regressor.get_parameter(name).requires_grad_(False)
    it, transition, gain = case("modal"), model.transition(), NO_GAIN
    assert isinstance(transition, ModalTransition)
    u, y = it.u[:25], it.y[:25] + 0.1 * it.scale
    if feedback:
        gain = np.zeros((2, len(it.state) + 1))
        gain[:, : transition.live], gain[:, -1] = 0.1 / it.scale[:, None], np.inf

    def run(transition, first):
        return transition.run(first[None], u[None], False, Correction(y[None], gain)).y / it.scale

    J = transition.jacobian(it.state, np.ones(len(it.state)), it.scale, gain=gain)(u, y, NO_CUTOFF)
    expected = jacobian_by_differences(transition, it.state, run)
    assert_allclose(J[:, :-1], expected, rtol=1e-5, atol=1e-6)


def test_a_linear_models_normal_matrix_equals_that_of_its_jacobian():
    data = mimo()[:TRAIN]
    model = tsi.StateSpace(3, 0, delay=[2, 0], epochs=1).fit(data)
    transition, scale = model.transition(), model.output_spread
    assert transition.has_normal_matrix
    state, u, y = model.initial_state(data[:20]).numpy(), data.u[20:].numpy(), data.y[20:].numpy()
    state_scale = np.arange(1.0, len(state) + 1)
    J = transition.jacobian(state, state_scale, scale)(u, y, NO_CUTOFF)
    errors = (y - transition.run(state[None], u[None]).y[0]) / scale
    found = transition.normal_matrix(state, state_scale, scale, u, errors, np.ones_like(y))
    assert_allclose(found, J.T @ J, rtol=1e-8, atol=1e-8)


@cache
def many_modes():
    """A plant of order 13, and two records of it behind a dead time of 2."""
    plant = system_of(*(resonance(0.95, a) for a in np.linspace(0.3, 2.6, 6)), [[0.9]], n_y=2)
    pieces = [piece_of(plant, 1500, 0.01, seed) for seed in (0, 1)]
    return plant, *(tsi.IOData(u=u[2:, :-1], y=y[:-2]) for u, y in pieces)


def test_a_high_odd_order_is_found_behind_a_dead_time_and_gaps(free_run_nrmse):
    plant, train, test = many_modes()
    u, y = train.u.clone(), train.y.clone()
    y[300:340] = y[::5, 0] = u[900] = torch.nan
    model = tsi.StateSpace(13, 0, delay=2, epochs=5).fit(train.with_signals(u, y))
    poles = model.linearize([0.0]).poles.numpy()
    assert np.abs(poles[:, None] - np.linalg.eigvals(plant.A)).min(0).max() < 2e-3
    assert free_run_nrmse(model, test, 50) < 0.012


def test_above_the_dense_order_centres_are_fed_back_through_channels():
    model = tsi.StateSpace(DENSE_ORDER + 1, 2, delay=2, epochs=1).fit(many_modes()[1][:300])
    assert isinstance(model.regressor, ModalNetwork) and len(model.regressor.channels)


def test_channels_beside_an_integrator_are_refused():
    with pytest.raises(SettingError, match="integrator"):
        tsi.StateSpace(3, channels=1, integrator=True)


@each_zoo_model
def test_the_regressor_reads_like_an_rbfn(name, tmp_path):
    net = case(name).model.regressor
    tsi.save(net.as_rbfn(), tmp_path / "net.pt")
    rbfn = tsi.load(tmp_path / "net.pt")
    assert_close(rbfn(points_for(net)), net(points_for(net)))
    for part in ("centers", "widths", "weights", "projection", "linear", "bias"):
        assert getattr(net, part).equal(getattr(rbfn, part))
    assert net.info == rbfn.info


def test_a_linear_regressors_linear_term_holds_the_poles():
    model = case("linear state space").model
    A = (model.regressor.linear * model.regressor.y_scale).T[:3, :3]
    assert_close(A, model.linearize(model.mean[2:]).A)


def test_runs_call_the_feedbacks_hooks_and_exports_do_not_drop_them(model):
    it, silent = case("modal"), copy.deepcopy(model)
    silent.regressor.channels.data.zero_()
    model.regressor.feedback.register_forward_hook(lambda net, X, Y: 0 * Y)
    u = it.u[:30]
    assert_close(model.simulate(u), silent.simulate(u))
    with pytest.raises(SettingError, match="hooks"):
        Formula.of(model)


def test_a_new_channel_carries_nothing(model):
    resizing.add_channel(model, np.random.default_rng(0))
    net, before = model.regressor, case("modal").model.regressor
    assert len(net.channels) == 3
    assert_close(net(points_for(net)), before(points_for(net)))


@torch.no_grad()
def test_pruning_gives_the_feedback_no_linear_term_that_compiled_runs_would_miss(model):
    net = resizing.prune(model, [mimo()[:TRAIN]], centers=1).regressor
    assert "1 centres" in model.describe()
    assert not net.feedback.linear.any() and not net.feedback.bias.any()
    assert_close(net.flat()(points_for(net)), net(points_for(net)))


@pytest.mark.parametrize("source", ["modal", "statespace"])
@pytest.mark.parametrize("target", ["modal", "statespace", "linear"])
def test_a_state_dict_brings_its_network_and_its_order_of_parameters(
    source, target, fitted_kind, tanh_plant
):
    data, source = tanh_plant(60), fitted_kind(source)
    if target == "linear":
        model = tsi.StateSpace(2, 0, epochs=1).fit(data)
    else:
        model = copy.deepcopy(fitted_kind(target))
    model.load_state_dict(source.state_dict())
    assert model.predict(data).equal(source.predict(data))
    assert [*dict(model.named_parameters())] == [*dict(source.named_parameters())]


def test_loading_another_number_of_channels_keeps_the_order_of_parameters(model):
    source = resizing.add_channel(copy.deepcopy(model), np.random.default_rng(0))
    model.load_state_dict(source.state_dict())
    assert [*dict(model.named_parameters())] == [*dict(source.named_parameters())]


def test_a_model_of_format_1_can_be_fitted_again_in_modal_form(tanh_plant):
    model, data = tsi.load(format1.path_of("statespace")), tanh_plant()
    old, run = copy.deepcopy(model.state_dict()), model.simulate(data.u)
    model.n_centers, model.epochs = 0, 1
    assert isinstance(model.fit(data).regressor, ModalNetwork)
    model.load_state_dict(old)
    assert model.simulate(data.u).equal(run)


@pytest.mark.parametrize(
    "part", ["state_rows", "output_rows", "channels", "feedback.weights", "feedback.projection"]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_file_whose_sizes_disagree_is_refused(part, axis, tmp_path):
    model, key = case("modal").model, f"regressor.{part}"
    tsi.save(model, tmp_path / "model.pt")
    rewrite(tmp_path / "model.pt", **{key: np.delete(model.state_dict()[key].numpy(), 0, axis)})
    with pytest.raises(ModelFileError):
        tsi.load(tmp_path / "model.pt")


def test_a_file_whose_core_has_another_order_is_refused(tmp_path):
    """With a state less and an output more, the map as a whole still has the right size."""
    tsi.save(case("modal").model, tmp_path / "model.pt")
    core = {"regressor.state_rows": np.zeros((2, 6)), "regressor.output_rows": np.zeros((3, 6))}
    rewrite(tmp_path / "model.pt", **core)
    with pytest.raises(ModelFileError):
        tsi.load(tmp_path / "model.pt")


@pytest.mark.parametrize("frozen", ["state_rows", "feedback.weights"])
def test_frozen_parameters_stay(frozen, fitted_kind, tanh_plant):
    start, data = copy.deepcopy(fitted_kind("modal")), tanh_plant(seed=3)
    data.y.mul_(1.3)
    start.regressor.get_parameter(frozen).requires_grad_(False)
    for model in (tsi.refine(start, data, epochs=3, prior=1.0), tsi.update(start, data)):
        kept = model.regressor.get_parameter(frozen)
        assert kept.equal(start.regressor.get_parameter(frozen)) and not kept.requires_grad
        assert not model.regressor.output_rows.equal(start.regressor.output_rows)


def test_refine_brings_unstable_poles_back(fitted_kind, tanh_plant, free_run_nrmse):
    start = copy.deepcopy(fitted_kind("modal"))
    start.regressor.state_rows.data[:, :2] *= 2.5
    assert start.linearize([0.0], torch.zeros(2)).poles.abs().max() > 1
    model = tsi.refine(start, tanh_plant(), epochs=20, prior=1.0)
    assert np.abs(np.linalg.eigvals(model.regressor.core().A)).max() <= 1
    assert free_run_nrmse(model, tanh_plant(seed=1)) < 0.15
