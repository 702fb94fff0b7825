import copy

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck
from torch.func import functional_call, jacfwd, jacrev, vmap
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.errors import DataError, NotFittedError

from ..export.zoo import LAGS, NAMES, case, free_run


def some_points(name):
    """A model, with three states and inputs."""
    model, _, state, u, _ = case(name)
    states = torch.tensor(state) + 0.1 * torch.arange(3)[:, None] * model.state_scaling().scale
    return model, states, torch.tensor(u[:3])


def near(actual, expected):
    assert_close(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_stepping_equals_simulate(name):
    it = case(name)
    with torch.no_grad():
        assert it.error(free_run(it.model.step, it.state, it.u)) < 1e-8


@pytest.mark.parametrize("name", NAMES)
def test_batches_and_broadcasts(name):
    model, states, u = some_points(name)
    y, after = model.step(states[:, None], u)
    assert (y.shape, after.shape) == ((3, 3, model.n_y), (3, 3, states.shape[1]))
    near((y[1, 2], after[1, 2]), model.step(states[1], u[2]))

    head = case(name).head
    halves = [signal.unflatten(0, (2, len(head) // 2)) for signal in (head.u, head.y)]
    near(model.initial_state(*halves)[1], model.initial_state(head[len(head) // 2 :]))


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"cancelling"}))  # too noisy to difference
def test_gradients_in_state_input_and_parameters_match_finite_differences(name):
    model, states, u = some_points(name)
    parameters, spread, n_y = dict(model.named_parameters()), model.state_scaling().scale, model.n_y

    def two_steps(d_state, d_u, *values):
        changed = dict(zip(parameters, values, strict=True))
        state, now = states + d_state * spread, u + d_u * model.std[n_y:]
        for _ in range(2):
            y, state = functional_call(model, changed, (state, now))
        return torch.cat([y / model.std[:n_y], state / spread], -1)

    point = [v.detach().clone().requires_grad_() for v in (0 * states, 0 * u, *parameters.values())]
    with torch.random.fork_rng():
        assert gradcheck(two_steps, point, fast_mode=True)


@pytest.mark.parametrize("name", NAMES)
def test_torch_func(name):
    model, states, u = some_points(name)
    near(vmap(model)(states, u), model(states, u))
    local = model.linearize(u, states)
    for jacobian in (jacrev, jacfwd) if states.numel() and u.numel() else ():
        derivatives = vmap(jacobian(model, (0, 1)))(states, u)
        near(derivatives, ((local.C, local.D), (local.A, local.B)))


@pytest.mark.parametrize("name", NAMES)
def test_torch_export_with_a_free_batch_size(name):
    model, states, u = some_points(name)
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (states, u), dynamic_shapes=(batch, batch))
    near(program.module()(states[:2], u[:2]), model(states[:2], u[:2]))


@pytest.mark.parametrize("name", NAMES)
def test_torch_compile_captures_one_graph(name):
    model, states, u = some_points(name)
    torch.compiler.reset()
    backend = "aot_eager" if name in ("sum", "state space", "modal") else "eager"
    near(torch.compile(model, fullgraph=True, backend=backend)(states, u), model(states, u))


def test_the_state_carries_gradients_back_to_the_samples():
    model, head, *_ = case("rbfn")
    u, y = (signal[:3].clone().requires_grad_() for signal in (head.u, head.y))
    assert gradcheck(lambda u, y: model.step(model.initial_state(u, y), [0.1])[0], (u, y))


def test_follows_the_models_dtype_and_changes_nothing():
    model, states, u = some_points("rbfn")
    before = states.clone()
    y, after = copy.deepcopy(model).float().step(states, u)
    assert y.dtype == after.dtype == torch.float32
    assert_close(y, model.step(states, u)[0].float(), rtol=0, atol=1e-4)
    assert torch.equal(states, before)


def test_mistakes_get_clear_errors():
    model, head, state, *_ = case("rbfn")
    with pytest.raises(DataError, match="initial_state"):
        model.step(state[1:], [0.0])
    with pytest.raises(DataError, match="one input"):
        model.step(state, np.zeros(2))
    with pytest.raises(DataError, match="at least 2"):
        model.initial_state(head[:1])
    with pytest.raises(NotFittedError):
        tsi.NARX(tsi.RBFN(), LAGS).step(state, [0.0])
