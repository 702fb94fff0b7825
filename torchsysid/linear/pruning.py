"""Dropping the modes of a fit that explain least."""

import numpy as np

from torchsysid.linear import modal
from torchsysid.linear.output_error import Fit
from torchsysid.linear.spectra import power_at

RIDGE = 1e-10  # of the states' variance; two modes may have all but merged
ROUNDING = 1e-16  # the variance of the errors of an exact fit


def pruned(fit: Fit, most: int, least: int = 1) -> Fit:
    """Without its weakest modes: down to order `most`, and on while they are not significant.

    A mode is significant if its loss would cost more than the Bayesian information criterion
    charges for it. The noise is taken at the mode's own frequency, as errors are seldom white.
    The modes that remain stand in for the others as far as they can.
    """
    basis, modes = modal.mode_basis(fit.system.A)
    fit = fit.in_basis(basis)
    (A, B, C, D), n = fit.system, fit.system.order
    signals = [np.c_[path, piece.u] for path, piece in zip(fit.paths, fit.pieces, strict=True)]
    gram = np.sum([block.T @ block for block in signals], 0)
    size = np.sqrt(gram.diagonal()) + 1e-100
    inverse = np.linalg.inv(gram / np.outer(size, size) + RIDGE * np.eye(len(gram)))
    readout = np.c_[C, D].T * size[:, None]
    poles = np.array([np.linalg.eigvals(A[np.ix_(mode, mode)])[0] for mode in modes])
    noise = power_at(poles, fit.errors) + ROUNDING
    charge = (B.shape[1] - 1 + len(C)) * np.log(fit.values)  # for each state

    kept = dict(enumerate(modes))
    while (order := sum(map(len, kept.values()))) > least:
        amounts = {i: np.linalg.solve(inverse[np.ix_(m, m)], readout[m]) for i, m in kept.items()}
        costs = {i: (amounts[i] * readout[m]).sum(0) / len(m) for i, m in kept.items()}
        if order <= most:
            costs = {i: costs[i] / noise[i] for i, m in kept.items() if order - len(m) >= least}
        weakest = min(costs, key=lambda i: costs[i].sum(), default=None)
        if weakest is None or (order <= most and costs[weakest].sum() > charge):
            break
        mode = kept.pop(weakest)
        readout -= inverse[:, mode] @ amounts[weakest]
        inverse -= inverse[:, mode] @ np.linalg.solve(inverse[np.ix_(mode, mode)], inverse[mode])

    states = np.array([state for mode in kept.values() for state in mode], int)
    C, D = np.hsplit((readout / size[:, None]).T, [n])
    return Fit(modal.System(A, B, C, D).of_states(states), fit.starts[:, states], fit.pieces)
