"""A model of each family, as it is before training on the free-run error."""

from collections.abc import Callable
from dataclasses import replace

from torchsysid.data.lags import Lags
from torchsysid.data.record import IOData
from torchsysid.dynamics.iv4 import IV4LSSVM
from torchsysid.dynamics.narx import NARX
from torchsysid.dynamics.stability import stabilize
from torchsysid.kernels import Additive, Gaussian, Hammerstein, Kernel, Linear, Polynomial
from torchsysid.regressors.lssvm import LSSVM
from torchsysid.regressors.rbfn import RBFN
from torchsysid.selection.recipe import Recipe
from torchsysid.training.descent import descend

GAUSSIAN_RANK, POLYNOMIAL_RANK = 60, 300
ONE_STEP_EPOCHS = 15


def network(recipe: Recipe, lags: Lags, records: list[IOData], stop: Callable[[], bool]) -> NARX:
    """An RBFN, or with no centres an ARX model, whose linear part is stable."""
    net = RBFN(
        n_centers=recipe.size,
        projection=recipe.projection,
        epochs=ONE_STEP_EPOCHS,
        prior=recipe.prior,
    )
    model = NARX(net, lags, despike=False)
    plan = net.plan(model.rows(model.prepare(records)))
    if recipe.size:
        descend(replace(plan, stop=stop))
    stabilize(model, 1.0)
    return model


def kernel_model(recipe: Recipe, lags: Lags, records: list[IOData], like: NARX | None) -> NARX:
    """An LS-SVM or IV4 model. It tunes itself, or takes its widths and gamma from `like`."""
    kernels: dict[str, Kernel] = {
        "polynomial": Polynomial(max(recipe.size, 1)),
        "gaussian": Linear() + Gaussian(),
        "hammerstein": Hammerstein(),
    }
    kernel, gamma = kernels.get(recipe.family, Linear() + Additive()), None
    if like is not None and isinstance(like.regressor, LSSVM):
        kernel, gamma = like.regressor.fitted_kernel, like.info["gamma"]
    rank = POLYNOMIAL_RANK if recipe.family == "polynomial" else GAUSSIAN_RANK
    if recipe.family == "iv4":
        return IV4LSSVM(kernel, lags, gamma, gamma, max_rank=rank, despike=False).fit(records)
    return NARX(LSSVM(kernel, gamma, max_rank=rank), lags, despike=False).fit(records)
