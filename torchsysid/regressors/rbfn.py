"""The radial basis function network."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.rows import MatrixRows, Rows
from torchsysid.data.scaling import Scaling
from torchsysid.errors import DataError
from torchsysid.kernels import gaussian_atoms
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.flat import Flat, Group
from torchsysid.regressors.start import (
    PENALTY,
    active_directions,
    choose_atoms,
    clip_outliers,
    robust_ridge,
    support_vectors,
)
from torchsysid.regressors.tail import (
    NetworkForm,
    gaussians,
    require_tail,
    tail_degree,
    tail_values,
    with_tail,
)
from torchsysid.solvers.lsr import ridge
from torchsysid.solvers.solution import FitInfo
from torchsysid.support.checks import as_tensor, require_count, require_positive
from torchsysid.support.devices import without_autocast
from torchsysid.training.loss import beta_floor
from torchsysid.training.objective import ModuleObjective, Objective, Plan, Stage, flatten
from torchsysid.training.prior import Prior

MAX_ROWS = 1_000_000  # training draws this many rows from a larger set
MAX_PROJECTION = 8
_PRECISION = {"weights": 0.05, "centers": 0.5, "widths": 10.0, "projection": 15.0, "linear": 5.0}
_AFFINE = ("bias", "linear")
_PAPER_PARAMETERS = ("bias", "weights", "centers", "widths")


@dataclass(frozen=True)
class RBFNInfo(FitInfo):
    """How an RBFN's training went.

    Attributes:
        epochs: The number that were run.
        beta: The last cut-off of the logistic loss, per output.
        downweighted: About how many rows have a squared error above that cut-off.
        objective: Instead of those, the dual objective of the SVR behind `from_svr`.
    """

    epochs: int | None = None
    beta: list[float] | None = None
    downweighted: int | None = None
    objective: float | None = None


class RBFN(Regressor):
    """`y_j = bias_j + Σ_i weights_ij exp(-|x - centers_i|² / (2 widths_i²))`.

    With all three sizes given this is an ordinary layer, usable at once. `fit` starts afresh:
    it finds the sizes left out, takes its centres from an SVR and its weights from least
    squares, and then trains everything on the annealed logistic loss.

    Args:
        in_features: The number of features.
        out_features: The number of outputs.
        n_centers: The number of centres; for `fit` a ceiling, by default up to 20.
        skip: Whether `fit` adds a linear term, `x @ linear`.
        projection: Whether `fit` measures distances after a learnt map, `x @ projection`; or
            that map's number of columns, by default up to 8.
        tail: The degree of a polynomial that `fit` adds on the same coordinates, or 0. Gaussians
            vanish outside the data; with a tail, a hardening spring goes on hardening.
        scale: Whether `fit` standardises features and outputs. The parameters, `C`, `epsilon`
            and `width` are then in standardised units.
        C: Of the initial SVR, as are `epsilon` and `width`; by default from the data.
        optimizer: `"lm"`, `"gd"`, `"adam"`, or a function from parameters to an optimiser.
        lr: The learning rate of a first-order optimiser.
        epochs: The most epochs; by default 300 for `"lm"` and 1000 otherwise.
        robust: If false, train on the squared error.
        prior: The strength of the pull towards small weights and the initial centres (`"lm"`).
        seed: For the rows that the start is computed on.
    """

    trains = True
    info_type = RBFNInfo
    form_type = NetworkForm

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | None = None,
        n_centers: int | None = None,
        *,
        skip: bool = True,
        projection: bool | int = True,
        tail: int = 0,
        scale: bool = True,
        C: float | None = None,
        epsilon: float | None = None,
        width: float | None = None,
        optimizer: Any = "lm",
        lr: float | None = None,
        epochs: int | None = None,
        robust: bool = True,
        prior: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_count("in_features", in_features)
        require_count("out_features", out_features)
        counts = {"n_centers": n_centers, "projection": projection, "epochs": epochs, "seed": seed}
        for name, count in counts.items():
            require_count(name, count, least=0)
        for name, value in {"C": C, "width": width, "lr": lr}.items():
            require_positive(name, value)
        require_positive("epsilon", epsilon, or_zero=True)
        require_positive("prior", prior, or_zero=True)
        require_tail(tail)
        self.in_features, self.out_features, self.n_centers = in_features, out_features, n_centers
        self.skip, self.project, self.tail, self.scale = skip, projection, tail, scale
        self.C, self.epsilon, self.width = C, epsilon, width
        self.optimizer, self.lr, self.epochs = optimizer, lr, epochs
        self.robust, self.prior, self.seed = robust, prior, seed
        self._is_layer = False  # whether the tensors come from the constructor, and not from a fit
        if in_features and out_features and n_centers:
            centers = torch.randn(n_centers, in_features, dtype=torch.float64)
            weights = torch.randn(n_centers, out_features, dtype=torch.float64) / n_centers**0.5
            flat = gaussian_network(
                centers, in_features**0.5, weights, weights.new_zeros(out_features)
            )
            self.set_flat(flat, _PAPER_PARAMETERS)
            self._is_layer = True

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"projection": self.project}

    def export_facts(self) -> dict[str, Any]:
        return super().export_facts() | ({"layer": True} if self._is_layer else {})

    def import_facts(self, facts: dict[str, Any]) -> None:
        super().import_facts(facts)
        self._is_layer = "layer" in facts

    def set_flat(self, flat: Flat, free: Collection[str]) -> Self:
        self._is_layer = False
        return super().set_flat(flat, free)

    def forward(self, X: Any) -> Tensor:
        """The RBFN paper's eq. 2, at `(..., features)` points:

            ŷ_j = Σ_i G_i w_ij,    G_i = exp(-|x - m_i|² / (2 σ_i²)),    i = 1 ... L

        `x` is a row of `X`, `m_i` is `centers[i]`, `σ_i` is `widths[i]`, `w_ij` is
        `weights[i, j]`. To that come a `bias` and, unless they are turned off, the scalings, the
        `projection` of `x` and the `linear` term. A `tail` has the rows after the first `L`.

        A bare layer returns the dtype that it is given.
        """
        net = self.form()
        L = gaussians(net)

        def formula(x: Tensor) -> Tensor:
            v = net.inputs.apply(x)
            with without_autocast(v):
                y = net.affine(v)
                if L:  # without centres and tail, the network is linear
                    G = gaussian_atoms(v @ net.projection, net.centers[:L], net.widths[:L])
                    y = y + G @ net.weights[:L]
                if tail_degree(net):
                    y = y + tail_values(net, v) @ net.weights[L:]
            return net.outputs.undo(y)

        Y = self._evaluate(formula, X, len(net.weights))
        keeps_dtype = self._is_layer and isinstance(X, Tensor) and X.is_floating_point()
        return Y.to(X.dtype) if keeps_dtype and X.itemsize < Y.itemsize else Y

    @classmethod
    @torch.no_grad()
    def from_svr(cls, X: Any, Y: Any, C: float, epsilon: float, width: float) -> Self:
        """The paper's untrained start, in the data's own units (its section III).

        An SVR on output 0 gives the centres and that output's weights and bias. Least squares,
        with a small ridge, gives those of the others. `info["objective"]` is the SVR's dual
        objective.
        """
        require_positive("C", C)
        require_positive("width", width)
        require_positive("epsilon", epsilon, or_zero=True)
        X, Y, _ = MatrixRows.checked(X, Y).block
        tol = float(Y[:, 0].std(correction=0) or 1) * (1e-8 if len(X) <= 1000 else 1e-4)
        atoms, first, dual = support_vectors(X, Y[:, 0], C, epsilon, width, tol)
        weights, bias = ridge(atoms(X), Y, 10 * PENALTY)
        weights[:, 0], bias[0] = first, dual.bias
        net = cls(
            n_centers=len(first),
            skip=False,
            projection=False,
            scale=False,
            C=C,
            epsilon=epsilon,
            width=width,
        )
        net.set_flat(gaussian_network(*atoms, weights, bias), _PAPER_PARAMETERS)
        net.fit_info = RBFNInfo(objective=dual.objective)
        return net

    def fit(
        self,
        X: Any,
        Y: Any,
        *,
        validation: tuple[Any, Any] | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        device: Any = None,
    ) -> Self:
        """Initialise and train. TensorBoard logs go to `log_dir`, with `validation` scored."""
        rows = MatrixRows.checked(X, Y, device=device)
        held = validation and MatrixRows.checked(*validation, device=rows.block.X.device)
        return self.fit_rows(rows, validation=held, log_dir=log_dir)

    def fit_rows(self, rows: Rows, validation: Rows | None = None, **options: Any) -> Self:  # type: ignore[override]
        plan = self.plan(rows)
        info: dict[str, Any] = {}
        if self.epochs != 0:
            from torchsysid.training.runner import train

            second_order = self.optimizer == "lm"
            info = train(
                self,
                plan if second_order else batches(rows, self.seed),
                plan.epochs if second_order else self.epochs or 1000,
                validation=self.objective(*_draw(validation, MAX_ROWS, 0)) if validation else None,
                optimizer=self.optimizer,
                lr=self.lr,
                robust=self.robust,
                **options,
            )
        return self.finish(rows, info)

    def initialize(self, X: Any, Y: Any) -> Self:
        """Take the SVR and least-squares start that `fit` would, without training."""
        self.plan(MatrixRows.checked(X, Y))
        return self

    @torch.no_grad()
    def plan(self, rows: Rows) -> Plan:
        """Initialise from `rows`, and lay out the second-order training on them.

        Most epochs see a sample that is large for the number of parameters; the last see all.
        """
        X, Y, _ = rows.sample(3000, self.seed)
        sizes = X.shape[1], Y.shape[1]
        if sizes != (self.in_features or sizes[0], self.out_features or sizes[1]):
            raise DataError(
                f"This RBFN was built for {self.in_features} features and {self.out_features} "
                f"outputs, but the data has {sizes[0]} and {sizes[1]}."
            )
        free = list(_PAPER_PARAMETERS)
        if self.skip:
            free.append("linear")
        if self.project:
            free.append("projection")
        self.set_flat(self._start(X, Y), free)

        size, epochs = len(flatten(list(self.parameters()))), self.epochs or 300
        row_cost = sizes[1] * (size**2 + 20_000) / (300 if X.is_cuda else 1)
        some = int(max(5e8 / row_cost, 8 * size / sizes[1]))
        epochs = self.epochs or int(np.clip(3e11 / (row_cost * min(some, rows.total)), 30, 300))
        counts = [(min(some, MAX_ROWS), epochs)]
        if rows.total > some:
            most = int(min(rows.total, MAX_ROWS, max(2e10 / row_cost, some)))
            polish = int(np.clip(6e10 / (row_cost * most), 1, max(epochs // 10, 1)))
            counts = [(some, max(epochs - polish, 1)), (most, polish)]
        stages = [Stage(partial(self._on_sample, rows, count), n) for count, n in counts]
        # A step that gains less than one value's share of the loss is only fitting noise.
        tolerance = float(np.clip(1 / (min(some, rows.total) * sizes[1]), 1e-5, 3e-3))
        return Plan(stages, self.parameter_prior(self.prior), tolerance)

    def _on_sample(self, rows: Rows, count: int) -> Objective:
        return self.objective(*_draw(rows, count, self.seed))

    def _start(self, X: Tensor, Y: Tensor) -> Flat:
        inputs, outputs = (
            Scaling.robust(part) if self.scale else Scaling.identity(part.shape[1], part)
            for part in (X, Y)
        )
        V, Y = inputs.apply(X), outputs.apply(Y)
        given = V if self.skip else V[:, :0]
        slopes, level = robust_ridge(given, Y, 1e-12)
        rest = clip_outliers(Y - given @ slopes - level)

        projection = torch.eye(V.shape[1]).to(V)
        size = MAX_PROJECTION if self.project is True else self.project
        if 0 < size < V.shape[1]:
            projection = active_directions(V, rest, size)
        count = self.n_centers
        if count is None:
            count = int(np.clip(Y.numel() // (3 * (projection.shape[1] + 1 + Y.shape[1])), 1, 20))
        Z = V @ projection
        if self.tail:  # it is fitted first, or Gaussians would take over what it can explain
            alone = replace(gaussian_network(Z[:0], 1.0, Y[:0], level), projection=projection)
            powers = tail_values(with_tail(alone, V, self.tail), V)
            W, bias = ridge(torch.cat([powers, given], 1), rest, PENALTY)
            of_tail, of_given = W.split([powers.shape[1], given.shape[1]])
            rest = rest - powers @ of_tail - given @ of_given - bias
            slopes, level = slopes + of_given, level + bias
        if count:
            lead = None if self.epsilon is None else Y[:, 0]  # the user's ε is meant for an output
            atoms = choose_atoms(Z, rest, count, given, self.C, self.epsilon, self.width, lead=lead)
            W, bias = ridge(torch.cat([atoms(Z), given], 1), rest, PENALTY)
            unit = atoms.width if self.project else 1.0
            weights, projection = W[: len(atoms.centers)], projection / unit
            flat = gaussian_network(atoms.centers / unit, atoms.width / unit, weights, level + bias)
            slopes = slopes + W[len(atoms.centers) :]
        else:
            projection = projection if self.tail else projection[:, :0]
            flat = gaussian_network((V @ projection)[:0], 1.0, Y[:0], level)
        linear = slopes if self.skip else V.new_zeros(V.shape[1], Y.shape[1])
        flat = replace(flat, inputs=inputs, outputs=outputs, linear=linear, projection=projection)
        if self.tail:
            flat = with_tail(flat, V, self.tail)
            flat.weights[gaussians(flat) :] = of_tail
        return flat

    def parameter_prior(self, strength: float, linear: Tensor | None = None) -> Prior:
        """A prior of small weights and, behind a projection, of smooth atoms near the origin.

        The linear term is free, unless a value for it to stay near is given.
        """
        free, parts = self.free_parameters(), []
        means: dict[str, Any] = {"weights": 0.0, "linear": linear}
        means |= {"centers": 0.0, "widths": 1.0, "projection": 0.0} if "projection" in free else {}
        of_tail = torch.arange(len(self.centers))[:, None] >= gaussians(self.form())
        if "centers" in means:  # the tail's are directions, which must not shrink to nothing
            means["centers"] = self.centers.detach() * of_tail.to(self.centers)
        for name, value in free.items():
            mean, zero = means.get(name), torch.zeros_like(value)
            precision = _PRECISION[name] if mean is not None else 1e-6 if name in _AFFINE else 0.1
            parts.append(
                (
                    value if mean is None else zero + mean,
                    zero + precision,
                )
            )
        centre, precisions = (flatten(part) for part in zip(*parts, strict=True))
        return Prior(centre, precisions, torch.zeros_like(centre).long(), strength)

    def objective(self, X: Any, Y: Any) -> Objective:
        """The standardised error on rows, for second-order training."""
        X, Y = as_tensor(X, "X", self.bias), as_tensor(Y, "Y", self.bias)
        if X.device.type != "cpu" or not self.compilable:
            return ModuleObjective(self, X, Y, self.y_scale)
        from torchsysid.regressors.onestep import OneStep

        return OneStep(self, X, Y)

    @torch.no_grad()
    def finish(self, rows: Rows, info: dict[str, Any]) -> Self:
        """Tidy up after training, and record in `info` how many rows were down-weighted."""
        self.widths.abs_()
        X, Y, _ = rows.preview
        errors = (Y - self(X)) / self.y_scale
        beta = errors.new_tensor(info["beta"]) if "beta" in info else beta_floor(errors)
        share = float((errors.square() > beta).any(1).double().mean())
        self.fit_info = RBFNInfo(info.get("epochs"), info.get("beta"), round(share * rows.total))
        return self


def gaussian_network(centers: Tensor, width: float, weights: Tensor, bias: Tensor) -> Flat:
    """The paper's network: no scaling, linear term or projection."""
    count, features = centers.shape
    return Flat(
        Scaling.identity(features, bias),
        Scaling.identity(len(bias), bias),
        bias,
        bias.new_zeros(features, len(bias)),
        weights,
        centers,
        bias.new_full((count,), width),
        torch.eye(features).to(bias),
        (Group(0, count, 0, features),) if count else (),
    )


def _draw(rows: Rows, count: int, seed: int) -> tuple[Tensor, Tensor]:
    return rows.take(rows.positions(count, seed))[:2]


def batches(rows: Rows, seed: int, size: int = 4096) -> list[tuple[Tensor, ...]]:
    """The rows, shuffled once and cut into `(X, Y)` batches."""
    X, Y, _ = rows.sample(MAX_ROWS, seed)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(X)))
    return [(X[part], Y[part]) for part in order.tensor_split(-(-len(X) // size))]
