"""Kernel terms with a formula of the user's own are evaluated as written."""

import copy
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.errors import PrecisionError, SettingError
from torchsysid.export.formula import Formula
from torchsysid.kernels import Gaussian, Linear, Polynomial, Term
from torchsysid.validation import bands

LAGS = tsi.Lags(2, 2)


def squared_distances(x, centers):
    return (x[:, None] - centers).square().sum(2)


@dataclass(frozen=True)
class Cauchy(Term):
    lengths: list = field(default_factory=lambda: [3.0])  # a list, so that it has no hash

    def atoms(self, x, centers):
        return 1 / (1 + squared_distances(x, centers) / self.lengths[0] ** 2)


class TallCauchy(Gaussian):
    """Its parent's diagonal would be wrong, and `fit` may choose its width."""

    def atoms(self, x, centers):
        return 3 / (1 + squared_distances(x, centers) / self.width**2)


class Saturating(Linear):
    def atoms(self, x, centers):
        return x.tanh() @ centers.tanh().T


class Exponential(Polynomial):
    """Its parent's dimension would be too small."""

    def atoms(self, x, centers):
        return (0.2 * x @ centers.T).exp()


class Plain(Term):
    """Not a dataclass."""

    def __init__(self, length=1.0):
        self.length = length

    def atoms(self, x, centers):
        return 1 / (1 + squared_distances(x, centers) / self.length**2)


KERNELS = [
    Cauchy(),
    TallCauchy(2.0),
    Saturating(),
    Exponential(1),
    Linear() + 2 * Cauchy(columns=[1], centered=True) + Gaussian(1.0, columns=[0]),
]
X, FRESH = torch.from_numpy(np.random.default_rng(0).normal(size=(120, 2))).split([90, 30])
Y = X[:, :1].sin() + X[:, 1:].abs()


@pytest.mark.parametrize("solver", ["auto", "dense", "lowrank", "cg"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_an_lssvm_solves_the_dual_system_of_the_formula(kernel, solver):
    alpha = torch.linalg.solve(kernel(X) + torch.eye(len(X)).double() / 8, Y)
    net = tsi.LSSVM(kernel, 8, bias=False, solver=solver).fit(X, Y)
    assert_close(net(FRESH), kernel(FRESH, X) @ alpha, rtol=0, atol=1e-6)
    assert_close(net(FRESH.view(5, 6, 2)), net(FRESH).view(5, 6, 1))
    terms = [net.term(i)(FRESH) for i in range(len(net.fitted_kernel.terms))]
    assert_close(net.intercept + sum(terms), net(FRESH))


@pytest.mark.parametrize("kernel", KERNELS)
def test_an_svr_equals_libsvm_on_the_formula(kernel):
    from sklearn import svm

    peer = svm.SVR(kernel="precomputed", C=1, epsilon=0.1, tol=1e-7).fit(kernel(X), Y[:, 0])
    net = tsi.SVR(kernel, C=1, epsilon=0.1, tol=1e-7).fit(X, Y)
    assert net(FRESH)[:, 0].tolist() == pytest.approx(peer.predict(kernel(FRESH, X)), abs=1e-3)


def test_attributes_that_are_no_dataclass_fields_are_kept():
    plain, cauchy = (tsi.LSSVM(2 * term, 10).fit(X, Y) for term in (Plain(3.0), Cauchy()))
    assert_close(plain(FRESH), cauchy(FRESH))


def test_the_precision_guard_sees_the_formula():
    with pytest.raises(PrecisionError):
        tsi.LSSVM(Cauchy([10.0]), 1e9, solver="dense").fit(X, Y).float()


class Rewritten(Gaussian):
    """The built-in formula, so that the built-in model is the right answer."""

    def atoms(self, x, centers):
        return (-squared_distances(x, centers) / (2 * self.width**2)).exp()


MODELS = {
    "lssvm": lambda term: tsi.NARX(tsi.LSSVM(Linear() + term), LAGS),
    "svr": lambda term: tsi.NARX(tsi.SVR(Linear() + term, C=1, tol=1e-8), LAGS),
    "iv4": lambda term: tsi.IV4LSSVM(Linear() + term, LAGS, gamma_ls=100),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_dynamic_models_follow_the_formula(build, tanh_plant):
    train, test = tanh_plant(80), tanh_plant(60, seed=1)
    test.y[20] = torch.nan
    model, expected = (build(term(columns="valve[k-1]")) for term in (Rewritten, Gaussian))
    model.fit(train), expected.fit(train)
    assert not model.built_in
    assert_close(model.simulate(test), expected.simulate(test), rtol=0, atol=1e-4)
    assert_close(model.predict(test, 3), expected.predict(test, 3), rtol=0, atol=1e-4)


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_what_works_and_what_needs_the_flat_form(build, tanh_plant, free_run_nrmse, tmp_path):
    train, test = tanh_plant(120), tanh_plant(100, seed=1)
    model = build(Cauchy(columns="valve[k-1]")).fit(train)
    assert free_run_nrmse(model, test) < 0.05
    fresh = build(Cauchy(columns="valve[k-1]"))
    fresh.load_state_dict(copy.deepcopy(model.state_dict()))
    assert fresh.predict(test).equal(model.predict(test))
    assert bands(model, test).upper.isfinite().all()
    assert free_run_nrmse(tsi.refine(model, train, epochs=3, prior=1.0), test) < 0.05
    with pytest.raises(SettingError, match="Cauchy has a formula of its own"):
        Formula.of(model)
    with pytest.raises(SettingError, match="state_dict"):
        tsi.save(model, tmp_path / "model.pt")


@pytest.mark.parametrize("other", [None, Gaussian(1.0), Cauchy([1.0]), Cauchy() + Linear()])
def test_a_state_dict_needs_the_same_formula(other):
    with pytest.raises(SettingError, match=r"kernel.*Cauchy"):
        tsi.LSSVM(other).load_state_dict(tsi.LSSVM(Cauchy(), 10).fit(X, Y).state_dict())


def test_a_report_is_whole(tanh_plant):
    model = MODELS["lssvm"](Cauchy(columns="valve[k-1]")).fit(tanh_plant(120))
    report = tsi.validate(model, tanh_plant(100, seed=1))
    assert not report.unavailable and report.behaviour.terms


def test_a_subclass_that_keeps_the_formula_keeps_the_flat_form(tanh_plant):
    class Named(Gaussian):
        pass

    data = tanh_plant(80)
    models = [tsi.NARX(tsi.LSSVM(term(2.0), 10), LAGS).fit(data) for term in (Named, Gaussian)]
    assert_close(*(tsi.refine(model, data, epochs=2).predict(data) for model in models))
