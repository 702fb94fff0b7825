"""The example of Chen, Wu, Fu, Ko and Jeng's RBFN paper, and the same plant with outliers.

It needs scikit-learn, whose libsvm is the reference for the SVR.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVR

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.training.runner import train

C, EPSILON, WIDTH = 1.0, 0.2, 1.25


def transitions(data: tsi.IOData) -> tuple[torch.Tensor, torch.Tensor]:
    """`(y[k], u[k])` and `y[k+1]`."""
    return torch.cat([data.y[:-1], data.u[:-1]], 1), data.y[1:]


def libsvm(X: np.ndarray, y: np.ndarray, tol: float) -> tuple[float, int]:
    """libsvm's dual objective and its number of support vectors."""
    svr = SVR(C=C, epsilon=EPSILON, gamma=0.5 / WIDTH**2, tol=tol).fit(X, y)
    beta, K = svr.dual_coef_[0], rbf_kernel(svr.support_vectors_, gamma=svr.gamma)
    return beta @ K @ beta / 2 - beta @ y[svr.support_] + EPSILON * np.abs(beta).sum(), len(beta)


@torch.no_grad()
def example(epochs: int, figure: Path) -> None:
    X, Y = transitions(plants.coupled())
    start, descended, damped = (tsi.RBFN.from_svr(X, Y, C, EPSILON, WIDTH) for _ in range(3))
    print(f"{'SVR on y1':<44}{'centres':>8}{'dual objective':>18}")
    duals = {"torchsysid, repeated rows merged": (start.info["objective"], len(start.centers))}
    for tol in (1e-9, 1e-3):
        duals[f"libsvm, tolerance {tol:g}"] = libsvm(X.numpy(), Y[:, 0].numpy(), tol)
    for name, (objective, count) in duals.items():
        print(f"{name:<44}{count:>8}{objective:>18.9f}")

    train(descended, [(X, Y)], epochs, optimizer="gd")
    train(damped, [(X, Y)], epochs // 10, optimizer="lm")
    nets = {
        "SVR and LSR start": start,
        f"gradient descent, {epochs} epochs": descended,
        f"Levenberg-Marquardt, {epochs // 10} epochs": damped,
        "fit, with the paper's SVR settings": tsi.RBFN(
            n_centers=15, C=C, epsilon=EPSILON, width=WIDTH, scale=False
        ).fit(X, Y),
        "RBFN(n_centers=15).fit": tsi.RBFN(n_centers=15).fit(X, Y),
    }
    print(f"\n{'Training':<44}{'centres':>8}{'RMSE y1':>10}{'RMSE y2':>10}")
    print(f"{'published: gradient descent, 1000 epochs':<44}{15:>8}{0.0102:>10}{0.0144:>10}")
    for name, net in nets.items():
        scores = "".join(f"{error:>10.6f}" for error in tsi.rmse(Y, net(X)))
        print(f"{name:<44}{len(net.centers):>8}{scores}")
    draw(X, Y, dict(list(nets.items())[:3])).savefig(figure, dpi=110)


def draw(X: torch.Tensor, Y: torch.Tensor, nets: dict[str, tsi.RBFN]) -> Figure:
    """The paper's figures: each output with the network's, and their difference."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    for i, (top, bottom) in enumerate(figure.subplots(2, 2, sharex=True).T):
        top.plot(Y[:, i], color="0.8", linewidth=5, label="plant")
        for name, net in nets.items():
            top.plot(net(X)[:, i], linewidth=1, label=name)
            bottom.plot((Y - net(X))[:, i], linewidth=1)
        top.set_ylabel(f"$y_{i + 1}$")
        bottom.set(xlabel="k", ylabel=rf"$y_{i + 1} - \hat y_{i + 1}$")
    figure.legend(*top.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def outlier_errors(samples: int, seed: int) -> dict[str, float]:
    """The one-step RMSE on fresh, noise-free data, after training on damaged targets."""
    rng = np.random.default_rng(seed)
    (X, Y), (X_test, Y_test) = (
        transitions(plants.coupled(rng.uniform(-1, 1, (samples + 1, 2)))) for _ in range(2)
    )
    noisy = Y.numpy() + rng.normal(0, 0.02, Y.shape)
    hit = (rng.random(Y.shape) < 0.1) * rng.choice([-1, 1], Y.shape)
    wrong = noisy + hit * rng.uniform(1, 4, Y.shape)
    cases = {
        "no outliers": (noisy, True),
        "10% off by 1 to 4": (wrong, True),
        "10% off by 100": (noisy + 100 * hit, True),
        "10% off by 1 to 4, squared error": (wrong, False),
    }
    nets = {k: tsi.RBFN(n_centers=25, robust=robust).fit(X, T) for k, (T, robust) in cases.items()}
    return {name: tsi.rmse(Y_test, net(X_test)).mean().item() for name, net in nets.items()}


def outliers(samples: int, runs: int) -> None:
    results = [outlier_errors(samples, seed) for seed in range(runs)]
    print(f"\n{f'Outliers, mean of {runs} runs':<44}{'test RMSE':>10}{'ratio':>8}{'worst':>8}")
    for name in results[0]:
        errors, clean = (np.array([run[key] for run in results]) for key in (name, "no outliers"))
        ratios = errors / clean
        print(f"{name:<44}{errors.mean():>10.4f}{ratios.mean():>8.2f}{ratios.max():>8.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/papers"), help="for the figure")
    parser.add_argument("--epochs", type=int, default=1000, help="of gradient descent")
    parser.add_argument("--samples", type=int, default=2000, help="in the outlier experiment")
    parser.add_argument("--runs", type=int, default=10, help="of the outlier experiment")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    example(options.epochs, options.out / "rbfn_paper.png")
    outliers(options.samples, options.runs)
    print(f"\nFigure: {options.out / 'rbfn_paper.png'}")
