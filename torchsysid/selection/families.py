"""The table of the model families that `identify` tries, and how a model of each is started."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

from torchsysid.data.gaps import with_slow_outputs_bridged
from torchsysid.data.record import IOData
from torchsysid.estimation.disturbances import train_with_disturbances
from torchsysid.estimation.linear_start import linear_start, unstable_start
from torchsysid.kernels import Additive, Gaussian, Hammerstein, Kernel, Linear, Polynomial
from torchsysid.linear.fitting import LOW_ORDER
from torchsysid.models.iv4 import IV4LSSVM
from torchsysid.models.narx import NARX
from torchsysid.models.statespace import StateSpace
from torchsysid.regressors.lssvm import LSSVM
from torchsysid.regressors.rbfn import RBFN
from torchsysid.selection import tuning
from torchsysid.selection.recipe import Family, Form, Hints, Recipe, Setup, Start
from torchsysid.selection.work import epoch_work
from torchsysid.training.descent import descend


def _subspace_start(setup: Setup) -> Start:
    if setup.sibling is not None:  # a linear model forgets its start once it has converged
        return Start(copy.deepcopy(setup.sibling))
    recipe = setup.recipe
    blank = StateSpace(recipe.order, 0, delay=recipe.delays, integrator=recipe.integrator)
    train_with_disturbances(blank.bind(setup.everything), recipe.noise)
    if recipe.unstable:
        return Start(unstable_start(blank, setup.records, setup.train), tuning.SUBSPACE_WORK)
    model, work = linear_start(blank, setup.records, setup.train, recipe.or_less), 0.0
    if recipe.order > LOW_ORDER:
        work = tuning.MODES_EPOCHS * epoch_work(model, sum(map(len, setup.records)))
    return Start(model, tuning.SUBSPACE_WORK + work)


def _rbfn_start(setup: Setup) -> Start:
    """An RBFN, or with no centres an ARX model, whose linear part is stable."""
    recipe, records = setup.recipe, _with_complete_rows(setup)
    assert setup.lags is not None
    net = RBFN(
        n_centers=recipe.size,
        projection=recipe.projection,
        epochs=tuning.ONE_STEP_EPOCHS,
        prior=recipe.prior,
    )
    model, work = NARX(net, setup.lags, despike=False), tuning.ARX_WORK
    plan = net.plan(model.rows(model.prepare(records)))
    if recipe.size:
        descend(replace(plan, stop=setup.stop))
        rows = min(sum(map(len, records)), tuning.ONE_STEP_ROWS)
        work += tuning.ONE_STEP_EPOCHS * epoch_work(model, rows)
    model.stabilize(1.0)
    return Start(model, work)


def _kernel_start(
    kernel_of: Callable[[Recipe], Kernel], rank: int = tuning.GAUSSIAN_RANK, iv: bool = False
) -> Callable[[Setup], Start]:
    """An LS-SVM or IV4 model. It tunes itself, or takes its widths and gamma from its sibling."""

    def start(setup: Setup) -> Start:
        assert setup.lags is not None
        kernel, gamma, sibling = kernel_of(setup.recipe), None, setup.sibling
        if isinstance(sibling, NARX) and isinstance(sibling.regressor, LSSVM):
            kernel, gamma = sibling.regressor.fitted_kernel, sibling.info["gamma"]
        model: NARX
        if iv:
            model = IV4LSSVM(kernel, setup.lags, gamma, gamma, max_rank=rank, despike=False)
        else:
            model = NARX(LSSVM(kernel, gamma, max_rank=rank), setup.lags, despike=False)
        model.fit(_with_complete_rows(setup))
        assert isinstance(model.regressor, LSSVM)
        work = tuning.KERNEL_WORK
        if sibling is None:
            curved = sum(not term.is_linear for term in model.regressor.fitted_kernel.terms)
            work += tuning.WIDTH_SEARCH_WORK * (curved + 1) ** 1.5
            work += tuning.IV_SEARCH_WORK if iv else 0
        return Start(model, work)

    return start


def _with_complete_rows(setup: Setup) -> list[IOData]:
    return [with_slow_outputs_bridged(record) for record in setup.records]


def _few_monomials(recipe: Recipe, features: int, outputs: int) -> bool:
    return math.comb(features + recipe.size, features) * outputs <= tuning.MAX_MONOMIALS


def _few_terms(recipe: Recipe, features: int, outputs: int) -> bool:
    return features <= tuning.MAX_TERMS


def _state_space_tries(hints: Hints) -> dict[float, dict[str, int]]:
    def entry(order: int, projection: int, integrator: bool = False) -> dict[str, int]:
        shape = {"order": order, "projection": projection, "integrator": integrator}
        return shape | {"size": hints.centers}

    return {
        1: entry(2, 1, integrator=True),
        2: entry(hints.order, 2, integrator=True),
        3: entry(max(hints.order, 2), 1),
        8: entry(2, 2),
        9: entry(hints.order + 1, 1),
        12: entry(hints.order, 3),
        15: entry(4, 1),
        17: entry(3, 2),
        18: entry(6, 1),
    }


def _fed_back_tries(hints: Hints) -> dict[float, dict[str, int]]:
    """A tail alone suits a spring. Many modes leave no other state-space model to compete."""

    def tail(order: int) -> dict[str, int]:
        return {"order": order, "projection": 1, "channels": 1, "tail": tuning.TAIL_DEGREE}

    tries: dict[float, dict[str, int]] = {3.5: tail(max(hints.order, 2)), 9.5: tail(6)}
    if hints.order < LOW_ORDER:
        return tries
    few_centers = {"order": hints.order, "size": 6, "projection": 2, "channels": 2}
    return {0.1: tries.pop(3.5), 0.2: few_centers} | tries


# Linear models have a phase of their own, before the first tries of the others.
ARX = Family("linear", Form.LAGS, _rbfn_start, lambda hints: {}, linear=True)
LINEAR_STATES = Family(
    "linear", Form.STATES, _subspace_start, lambda hints: {}, linear=True, needs_inputs=True
)
STATE_SPACE = Family(
    "statespace", Form.STATES, None, _state_space_tries, size="centres", needs_inputs=True
)
FED_BACK = Family(
    "statespace", Form.STATES, None, _fed_back_tries, size="centres", needs_inputs=True
)

# The turns put first what most often wins.
FAMILIES = [
    ARX,
    LINEAR_STATES,
    Family(
        "polynomial",
        Form.LAGS,
        _kernel_start(lambda recipe: Polynomial(max(recipe.size, 1)), tuning.POLYNOMIAL_RANK),
        lambda hints: {7: {"order": min(hints.lags, 3)}, 10: {"order": 2, "size": 2}},
        size="degree",
        usual={"size": 3},
        affordable=_few_monomials,
    ),
    Family(
        "gaussian",
        Form.LAGS,
        _kernel_start(lambda recipe: Linear() + Gaussian()),
        lambda hints: {11: {"order": 2}},
    ),
    Family(
        "additive",
        Form.LAGS,
        _kernel_start(lambda recipe: Linear() + Additive()),
        lambda hints: {4: {"order": 2, "taps": 1}, 5: {"order": 2, "taps": 2}},
        affordable=_few_terms,
    ),
    Family(
        "hammerstein",
        Form.LAGS,
        _kernel_start(lambda recipe: Hammerstein()),
        lambda hints: {13: {"order": min(hints.lags, 3)}},
        affordable=_few_terms,
    ),
    Family(
        "iv4",
        Form.LAGS,
        _kernel_start(lambda recipe: Linear() + Additive(), iv=True),
        lambda hints: {14: {"order": 2}},
        affordable=_few_terms,
        needs_inputs=True,
    ),
    Family(
        "rbfn",
        Form.LAGS,
        _rbfn_start,
        lambda hints: {
            6: {"order": min(hints.lags, 3), "size": hints.centers},
            16: {"order": 2, "size": 2 * hints.centers, "projection": 4},
        },
        size="centres",
        usual={"size": 6, "projection": 2},
    ),
    STATE_SPACE,
    FED_BACK,
]


def family_names() -> list[str]:
    """Those that a user can pin."""
    return list(dict.fromkeys(family.name for family in FAMILIES))
