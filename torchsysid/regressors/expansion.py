"""Regressors that are a kernel expansion: a sum of terms that can be looked at alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsysid.data.rows import Rows
from torchsysid.data.scaling import Scaling
from torchsysid.errors import NotFittedError, SettingError
from torchsysid.kernels import Gaussian, Kernel, Linear, Polynomial, Sum, Term
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.flat import AtomKind, Flat, Group, TermForm
from torchsysid.solvers.basis import TermBasis, choose_bases, features
from torchsysid.solvers.solution import Solution
from torchsysid.support.codec import decode, encode

_TERMS = (Linear, Polynomial, Gaussian)  # the classes that can be rebuilt from their settings


class Columns(NamedTuple):
    """The arguments of `Kernel.expand`: the features, and how many of them are past outputs."""

    features: int
    feedback: int


class Expansion(Regressor):
    """`f(x) = intercept + Σ_i term(i)(x)`, with a term for each term of the kernel."""

    term_means: Tensor

    def __init__(self, kernel: Kernel | None) -> None:
        super().__init__()
        if not isinstance(kernel, Kernel | None):
            raise SettingError(f"kernel must come from torchsysid.kernels, got {kernel!r}.")
        self.kernel = kernel
        self.put("term_means", self.bias)
        self._fitted_kernel: Sum | None = None
        # Set if the kernel has terms of the user's own, which loading expands again from `kernel`.
        self._own_terms: Columns | None = None

    def export_facts(self) -> dict[str, Any]:
        facts = super().export_facts()
        if self._fitted_kernel is not None:
            facts = {"groups": facts["groups"], "kernel": encode(self._fitted_kernel)} | facts
        if self._own_terms is not None:
            facts["own_terms"] = list(self._own_terms)
        return facts

    def import_facts(self, facts: dict[str, Any]) -> None:
        super().import_facts(facts)
        self._fitted_kernel = self._kernel_of(facts) if "kernel" in facts else None
        self._own_terms = Columns(*facts["own_terms"]) if "own_terms" in facts else None

    @property
    def fitted_kernel(self) -> Sum:
        """The kernel as it was used: with its widths chosen and its columns by position."""
        if self._fitted_kernel is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return self._fitted_kernel

    def structure(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        # A fit brings built-in terms with it, but needs this instance's code for any others.
        own = {"kernel": encode(self._kernel_of(facts))} if "own_terms" in facts else {}
        return super().structure(facts) | own

    def _kernel_of(self, facts: Mapping[str, Any]) -> Sum:
        """A fit's kernel. Facts hold no code, so the user's own terms come from `self.kernel`."""
        if "own_terms" not in facts:
            return decode(facts["kernel"], (Sum, *_TERMS))
        given = self.kernel.expand(*facts["own_terms"]) if self.kernel else ()
        fitted = facts["kernel"]["terms"]
        return Sum((*map(_as_fitted, given, fitted, strict=False), *given[len(fitted) :]))

    @property
    def built_in(self) -> bool:
        return super().built_in and not self._own_formulas()

    def _own_formulas(self) -> list[Term]:
        terms = self.fitted_kernel.terms if self._own_terms is not None else ()
        return [term for term in terms if not term.built_in]

    def flat(self) -> Flat:
        own = self._own_formulas()
        if own:
            raise SettingError(
                f"This needs Linear, Polynomial or Gaussian terms, but {type(own[0]).__name__} "
                "has a formula of its own. To deploy such a model, use torch.export."
            )
        return super().form()

    def form(self) -> Flat:
        flat = super().form()
        if self._own_terms is None:
            return flat
        curved = [term for term in self.fitted_kernel.terms if not term.is_linear]
        return TermForm(**vars(flat), terms=dict(zip(flat.groups, curved, strict=True)))

    @property
    def intercept(self) -> Tensor:
        """The constant that the terms leave over, per output."""
        return self.form().outputs.undo(self.bias + self.term_means.sum(0))

    def term(self, index: int) -> Callable[[Any], Tensor]:
        """One additive term as a function of full regressor rows."""
        self._alone(index)
        return lambda X: self._evaluate(self._alone(index), X, len(self.weights))

    def coefficients(self, index: int = 0) -> Tensor:
        """The slopes of a linear term, `(its columns, outputs)`."""
        flat, term = self._alone(index), self.fitted_kernel.terms[index]
        if not term.is_linear:
            raise SettingError(f"Term {index} is {term}; only a Linear term has coefficients.")
        return (flat.linear / self.x_scale[:, None] * self.y_scale)[
            list(term.columns or ())
        ].detach()

    def _alone(self, index: int) -> Flat:
        flat, terms = self.form(), self.fitted_kernel.terms
        if not -len(terms) <= index < len(terms):
            raise SettingError(f"There is no term {index}: the kernel has {len(terms)}.")
        # Linear terms are stored as their sum; where they overlap, each owns its weight's share.
        linear_weights = self._linear_weights()
        share = linear_weights[index] / linear_weights.sum(0).clamp_min(1e-30)
        group = sum(not term.is_linear for term in terms[:index])
        return replace(
            flat,
            outputs=Scaling(torch.zeros_like(self.y_shift), self.y_scale),
            bias=-self.term_means[index],
            linear=share[:, None] * flat.linear,
            groups=() if terms[index].is_linear else (flat.groups[group],),
        )

    def _linear_weights(self) -> Tensor:
        terms = self.fitted_kernel.terms
        linear_weights = self.linear.new_zeros(len(terms), len(self.linear))
        for row, term in zip(linear_weights, terms, strict=True):
            if term.is_linear:
                row[list(term.columns)] = term.weight
        return linear_weights

    def _prepare(self, rows: Rows, default: Kernel) -> tuple[Sum, Rows, Scaling]:
        """The resolved kernel and the rows it sees: standardised, if it is the `default`."""
        X, Y, _ = rows.preview
        scaling = Scaling.of([X]) if self.kernel is None else Scaling.identity(X.shape[1], X)
        if self.kernel is None:
            rows = rows.scaled(scaling, Scaling.identity(Y.shape[1], Y))
        return (
            (self.kernel or default).resolve(X.shape[1], rows.names, rows.feedback),
            rows,
            scaling,
        )

    def adopt_solution(self, kernel: Sum, solution: Solution, rows: Rows, inputs: Scaling) -> Self:
        """Become `solution`, which was found on `rows`; those are scaled by `inputs`."""
        X, Y, _ = rows.preview
        scale = Y.std(0, correction=0)
        scale = torch.where(scale > 1e-12 * Y[0].abs(), scale, Y[0].abs() + (Y[0] == 0))
        outputs = Scaling(torch.zeros_like(scale), scale)
        self.set_flat(_as_flat(kernel, solution, inputs, outputs), ("bias", "linear", "weights"))
        self.fit_info, self._fitted_kernel = solution.info, kernel
        has_own_terms = any(type(term) not in _TERMS for term in kernel.terms)
        self._own_terms = Columns(X.shape[1], rows.feedback) if has_own_terms else None
        self.put("term_means", X.new_zeros(len(kernel.terms), len(scale)))
        self.center_terms(inputs.undo(X))
        return self

    @torch.no_grad()
    def center_terms(self, X: Tensor) -> None:
        """Move the mean over `X` of each centred term into the intercept."""
        for index, term in enumerate(self.fitted_kernel.terms):
            if term.centered:
                self.term_means[index] += self.term(index)(X).mean(0) / self.y_scale

    @torch.no_grad()
    def reduce_rank(self, X: Tensor, max_rank: int) -> tuple[Tensor, Tensor]:
        """Project the expansion, as seen at the rows `X`, onto at most `max_rank` centres.

        Returns:
            A matrix whose columns are well-scaled directions for the free parameters to move in:
            those that are orthonormal in the kernel's own norm. And a label for each column: 0
            for the affine part, and a number of its own for each other term and output.
        """
        flat, kernel = self.flat(), self.fitted_kernel
        V = flat.inputs.apply(X)
        held = len(flat.weights) + int((self._linear_weights() > 0).sum())
        bases, _ = choose_bases(kernel, V, 1e-12, min(held, max_rank))
        phi = features(bases, V)
        phi = torch.cat([phi, torch.ones_like(phi[:, :1])], 1)
        penalty = 1e-7 * torch.eye(phi.shape[1]).to(phi)
        target = pad(flat.outputs.apply(self(X)), (0, 0, 0, len(penalty)))
        rho = torch.linalg.lstsq(torch.cat([phi, penalty]), target, driver="gels").solution
        parts = rho[:-1].split([len(basis.centers) for basis in bases])
        weights = tuple(b.whitening @ p * self.y_scale for b, p in zip(bases, parts, strict=True))
        centers = tuple(basis.centers for basis in bases)
        solution = Solution(centers, weights, rho[-1] * self.y_scale)
        fit_info = self.fit_info
        self.set_flat(_as_flat(kernel, solution, flat.inputs, flat.outputs), self.free_parameters())
        self.fit_info = fit_info
        return self._directions([b for b in bases if not b.term.is_linear])

    def _directions(self, bases: list[TermBasis]) -> tuple[Tensor, Tensor]:
        variances, outputs = self._linear_weights().sum(0), len(self.bias)
        slopes = torch.diag(variances.sqrt())[:, variances > 0]
        single = torch.block_diag(variances.new_ones(1, 1), slopes, *(b.whitening for b in bases))
        sizes = torch.tensor([1 + slopes.shape[1], *(len(basis.centers) for basis in bases)])
        term = torch.arange(len(sizes)).repeat_interleave(sizes)[:, None]
        labels = (term * outputs - torch.arange(outputs)).clamp_min(0).flatten().to(single.device)
        return torch.kron(single.contiguous(), torch.eye(outputs).to(single)), labels


def _as_fitted(term: Term, fitted: dict[str, Any]) -> Term:
    """`term` with what a fit filled in: its columns by position, and a Gaussian's width."""
    if isinstance(term, Gaussian) and term.width is None:
        term = term.changed(width=fitted.get("width"))
    return term.changed(columns=tuple(fitted["columns"]))


def _as_flat(kernel: Sum, solution: Solution, inputs: Scaling, outputs: Scaling) -> Flat:
    bias = solution.bias / outputs.scale
    identity = torch.eye(len(inputs.shift), dtype=bias.dtype, device=bias.device)
    linear = bias.new_zeros(len(identity), len(bias))
    pairs = zip(kernel.terms, solution.centers, strict=True)
    widest = max((points.shape[1] for term, points in pairs if not term.is_linear), default=0)
    weights, centers, widths = [linear[:0]], [bias.new_zeros(0, widest)], [bias[:0]]
    columns: list[int] = []
    groups = []
    for term, points, values in zip(kernel.terms, solution.centers, solution.weights, strict=True):
        if term.is_linear:
            linear += term.select(identity) @ (points.T @ values)
            continue
        first = sum(map(len, weights))
        group = Group(first, len(points), len(columns), points.shape[1])
        if isinstance(term, Polynomial):
            degree, offset = int(term.degree), float(term.offset)
            group = group._replace(kind=AtomKind.POLYNOMIAL, degree=degree, offset=offset)
        groups.append(group)
        columns += term.columns
        weights.append(values)
        centers.append(pad(points, (0, widest - points.shape[1])))
        width = term.width if isinstance(term, Gaussian) and term.width else 1.0
        widths.append(bias.new_full((len(points),), width))
    return Flat(
        inputs,
        outputs,
        bias,
        linear / outputs.scale,
        torch.cat(weights) / outputs.scale,
        torch.cat(centers),
        torch.cat(widths),
        identity[:, columns],
        tuple(groups),
    )
