"""What every dynamic model promises."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.errors import DataError, DivergenceError, NotFittedError, PrecisionError


@pytest.fixture
def data(tanh_plant):
    return tanh_plant(90, seed=1)


def test_identifies_the_plant(each_model, data, free_run_nrmse):
    assert free_run_nrmse(each_model, data) < 0.05
    assert (each_model.input_names, each_model.output_names) == (("valve",), ("level",))
    assert (each_model.dt, each_model.warmup) == (0.1, 2)


def test_the_same_data_gives_the_same_model(each_kind, each_model, tanh_plant, data):
    again = each_kind.fit(tanh_plant())
    assert again.simulate(data, data.y[:5]).equal(each_model.simulate(data, data.y[:5]))


def test_simulate_returns_the_rows_after_y0_as_a_float64_tensor(each_model, data):
    y = each_model.simulate(data.u, y0=data.y[:7])
    assert y.shape == (83, 1) and y.dtype == torch.float64
    assert y.equal(each_model.simulate(data.u[:, 0].numpy(), data.y[:7, 0].tolist()))
    assert each_model.simulate(data.u[:7], data.y[:7]).shape == (0, 1)


def test_simulate_reads_no_output_of_the_record_it_is_given(each_model, data):
    blind = tsi.IOData(u=data.u, y=np.full(len(data), np.nan))
    assert each_model.simulate(blind, data.y[:5]).equal(each_model.simulate(data, data.y[:5]))


def test_y0_of_exactly_the_warmup_works_and_a_shorter_one_names_the_length(each_model, data):
    assert each_model.simulate(data.u, data.y[:2]).shape == (88, 1)
    with pytest.raises(DataError, match="at least 2 samples, got 1"):
        each_model.simulate(data.u, data.y[:1])


def test_a_narx_starts_from_the_last_samples_and_a_state_space_model_from_all(each_model, data):
    y0 = data.y[:6].clone()
    y0[:4] += 0.02
    same = each_model.simulate(data, y0).equal(each_model.simulate(data, data.y[:6]))
    assert same == isinstance(each_model, tsi.NARX)


def test_without_y0_the_run_starts_at_rest(each_model):
    y = each_model.simulate(np.full(20, 0.5)).detach()
    assert_close(y, y[:1].expand(20, 1))
    assert float(y[0]) == pytest.approx(np.tanh(0.5) / 0.4, abs=0.08)


def test_batches_equal_single_runs(each_model, data):
    u, y0 = data.u.view(3, 1, 30, 1), data.y.view(3, 1, 30, 1)[..., :4, :]
    singles = torch.stack([each_model.simulate(u[i, 0], y0[i, 0]) for i in range(3)])
    assert_close(each_model.simulate(u, y0), singles[:, None])
    assert_close(each_model.simulate(u, y0[0, 0])[0, 0], singles[0])
    with pytest.raises(DataError, match="batch shapes"):
        each_model.simulate(u[:, 0], y0[:2, 0])
    with pytest.raises(DataError, match="batch shapes"):
        each_model.step(each_model.initial_state(u[:, 0, :4], y0[:, 0]), u[:2, 0, 4])


def test_the_compiled_run_and_its_gradients_equal_the_torch_loop(each_model, data):
    u = data.u[:40].clone().requires_grad_()
    results = []
    for compiled in (True, False):
        y = each_model.simulate(u, data.y[:4], compiled=compiled)
        leaves = [u, *each_model.parameters()]
        results.append((y, torch.autograd.grad((y * data.y[4:40]).sum(), leaves)))
    assert_close(*results, rtol=1e-7, atol=1e-8)


def test_gradients_match_finite_differences(each_model, data):
    head, tail = data.u[:3], data.u[3:9].clone().requires_grad_()
    y0 = data.y[:3].clone().requires_grad_(isinstance(each_model, tsi.NARX))
    assert torch.autograd.gradcheck(
        lambda tail, y0: each_model.simulate(torch.cat([head, tail]), y0), (tail, y0)
    )


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_predict_equals_a_hand_written_loop(each_model, data, steps):
    rows = []
    for known in range(each_model.warmup, len(data) - steps + 1):
        state = each_model.initial_state(data[:known])
        for u in data.u[known : known + steps]:
            y, state = each_model.step(state, u)
        rows.append(y)
    assert_close(each_model.predict(data, steps=steps), torch.stack(rows))


def test_missing_outputs_do_not_spoil_a_start_or_a_prediction(each_model, data):
    y = data.y.clone()
    y[[9, 40, 41, 80]] = torch.nan
    gappy = tsi.IOData(u=data.u, y=y)
    assert (each_model.predict(gappy, 2) - each_model.predict(data, 2)).abs().max() < 0.15
    assert (each_model.simulate(data, y[:10]) - data.y[10:]).abs().max() < 0.15


def test_running_twice_gives_the_same_answer_and_changes_nothing(each_model, data):
    before = copy.deepcopy(each_model.state_dict())
    assert each_model.simulate(data, data.y[:5]).equal(each_model.simulate(data, data.y[:5]))
    assert each_model.predict(data, 3).equal(each_model.predict(data, 3))
    assert_close(each_model.state_dict(), before, rtol=0, atol=0)


def test_an_overflow_names_its_step(each_model, data):
    model = copy.deepcopy(each_model)
    with torch.no_grad():
        for name, parameter in model.regressor.named_parameters():
            if name in ("linear", "state_rows", "skip.weight"):
                parameter.mul_(1e20)
    with pytest.raises(DivergenceError, match=r"at step \d+") as caught:
        model.simulate(data, data.y[:2])
    step = int(str(caught.value).split("step ")[1].split(":")[0])
    assert model.simulate(data[:step], data.y[:2]).isfinite().all()
    with pytest.raises(DivergenceError):
        model.simulate(data[: step + 1], data.y[:2])
    with pytest.raises(DivergenceError):
        model.predict(data[:50], steps=40)


def test_bad_arguments_name_their_cause(each_model, data):
    u = data.u.clone()
    u[17] = torch.nan
    other_dt = tsi.IOData(u=data.u, y=data.y, dt=0.2)
    for call, cause in [
        (lambda: each_model.simulate(u, data.y[:5]), "'valve', row 17"),
        (lambda: each_model.simulate(data.u.T, data.y[:5]), "transpose"),
        (lambda: each_model.simulate(data.u[:3], data.y[:5]), "must cover"),
        (lambda: each_model.simulate(y0=data.y[:5], steps=5), "needs the inputs"),
        (lambda: each_model.simulate(other_dt, data.y[:5]), "dt=0.1, got dt=0.2"),
        (lambda: each_model.predict(other_dt), "dt=0.1, got dt=0.2"),
        (lambda: each_model.simulate(pd.Series(data.u[:, 0], name="pump")), "'pump'"),
        (lambda: each_model.predict(data[:4], steps=3), "at least 5 samples"),
        (lambda: each_model.predict(data.y), "IOData"),
        (lambda: each_model.predict(data, steps=0), "steps"),
    ]:
        with pytest.raises(tsi.SysIdError, match=cause):
            call()
    with pytest.raises(TypeError, match="y_0"):
        each_model.simulate(data.u, y_0=data.y[:5])


def test_use_before_fit(each_kind, data, tmp_path):
    model = each_kind.blank(data)
    for call in (
        lambda: model.simulate(data.u, data.y[:5]),
        lambda: model.simulate(data.u),
        lambda: model.predict(data),
        lambda: model.step(torch.zeros(4), [0.0]),
        lambda: tsi.refine(model, data),
        lambda: tsi.save(model, tmp_path / "model.pt"),
    ):
        with pytest.raises(NotFittedError, match="fit"):
            call()


def test_float32_is_accurate_or_refused(each_model, data):
    model, expected = copy.deepcopy(each_model), each_model.simulate(data, data.y[:5])
    try:
        model.float()
    except PrecisionError:
        assert model.simulate(data, data.y[:5]).equal(expected)
        return
    for compiled in (True, False):
        y = model.simulate(data, data.y[:5], compiled=compiled)
        assert_close(y, expected.float(), rtol=0, atol=1e-3)
    assert model.predict(data, 2).dtype == torch.float32


def test_a_fresh_instance_takes_a_fitted_state_dict(each_kind, each_model, data):
    model = each_kind.blank(data)
    model.load_state_dict(each_model.state_dict())
    assert model.simulate(data, data.y[:5]).equal(each_model.simulate(data, data.y[:5]))


def test_a_model_fitted_in_inference_mode_has_gradients(each_kind, data):
    model = each_kind.blank(data)
    with torch.inference_mode():
        model.fit(data)
        model.simulate(data, data.y[:5])
    model.simulate(data, data.y[:5], compiled=False).sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_a_failed_fit_leaves_the_previous_one(each_model, data):
    model = copy.deepcopy(each_model)
    with pytest.raises(DataError):
        model.fit(tsi.IOData(u=[5.0, 6.0], y=[7.0, 9.0]))
    assert model.simulate(data, data.y[:5]).equal(each_model.simulate(data, data.y[:5]))
