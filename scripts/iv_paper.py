"""Table I and figures 1 and 2 of Laurain, Zheng and Tóth's IV4-LS-SVM paper, and `refine` after."""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.kernels import Gaussian, Linear

# The paper's σ of 3 and 0.5 are widths times the root of 2.
KERNEL = (
    Linear(columns=[0]) + Gaussian(3 / 2**0.5, columns=[1]) + Gaussian(0.5 / 2**0.5, columns=[2])
)
LAGS = tsi.Lags(y=2, u=[0])
PUBLISHED = {"LS-SVM": (-0.528, 0.0142, 82.61, 1.29), "IV4-LS-SVM": (-0.699, 0.0202, 91.99, 1.86)}
# For each nonlinearity: its term of the kernel, the range to draw, and the truth.
CURVES = {
    "g(u)": (2, np.linspace(-0.5, 0.5, 101), plants.output_error_g),
    "f(y)": (1, np.linspace(-2.5, 2.5, 101), plants.output_error_f),
}


@torch.no_grad()
def one_run(seed: int) -> dict[str, dict]:
    """Each method's ρ₁, nonlinearities, and BFR against a fresh record without noise."""
    data, fresh = plants.output_error(seed=2 * seed)[0], plants.output_error(seed=2 * seed + 1)[1]
    ls = tsi.NARX(tsi.LSSVM(KERNEL, gamma=3500, bias=False), LAGS, scale=False).fit(data)
    iv = tsi.IV4LSSVM(KERNEL, LAGS, gamma=500, gamma_ls=3500, bias=False, scale=False).fit(data)
    results = {}
    for name, model in {
        "LS-SVM": ls,
        "IV4-LS-SVM": iv,
        "IV4, refined": tsi.refine(iv, data),
    }.items():
        results[name] = {
            "rho": model.regressor.coefficients(0).item(),
            "bfr": tsi.bfr(fresh.y[2:], model.simulate(fresh.u, fresh.y[:2])).item(),
        }
        for label, (term, grid, truth) in CURVES.items():
            curve = model.regressor.term(term)(np.tile(grid[:, None], 3))[:, 0].numpy()
            # The data only fixes the sum of the two terms' constants, so each is aligned at zero.
            results[name][label] = curve - np.interp(0, grid, curve - truth(grid))
    return results


def print_table(methods: dict[str, dict]) -> None:
    def row(name: str, rho: float, rho_std: float, bfr: float, bfr_std: float) -> None:
        print(f"{name:<24}{rho:>9.3f}{rho_std:>9.4f}{bfr:>10.2f}{bfr_std:>9.2f}")

    print(f"{'True ρ₁ = -0.7':<24}{'mean ρ₁':>9}{'std ρ₁':>9}{'mean BFR':>10}{'std BFR':>9}")
    for name, runs in methods.items():
        if name in PUBLISHED:
            row(f"{name}, published", *PUBLISHED[name])
        row(name, runs["rho"].mean(), runs["rho"].std(), runs["bfr"].mean(), runs["bfr"].std())


def draw(methods: dict[str, dict]) -> Figure:
    """The true nonlinearities, and each method's mean estimate ± one standard deviation."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    rows = figure.subplots(len(CURVES), len(methods), sharey="row")
    for row, (label, (_, grid, truth)) in zip(rows, CURVES.items(), strict=True):
        for axes, (name, runs) in zip(row, methods.items(), strict=True):
            mean, std = runs[label].mean(0), runs[label].std(0)
            axes.fill_between(grid, mean - std, mean + std, alpha=0.3, label="± standard deviation")
            axes.plot(grid, mean, label="mean estimate")
            axes.plot(grid, truth(grid), "k:", label="true")
            axes.set(title=name, xlabel=label[2])
        row[0].set_ylabel(label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/papers"), help="for the figure")
    parser.add_argument("--runs", type=int, default=100, help="of the Monte Carlo simulation")
    options = parser.parse_args()
    results = [one_run(seed) for seed in range(options.runs)]
    methods = {
        name: {key: np.array([run[name][key] for run in results]) for key in first}
        for name, first in results[0].items()
    }
    print_table(methods)
    options.out.mkdir(parents=True, exist_ok=True)
    draw(methods).savefig(options.out / "iv_paper.png", dpi=110)
    print(f"\nFigure: {options.out / 'iv_paper.png'}")
