"""What its training data has shown of a plant's parameters, in a form that new data can add to."""

from typing import NamedTuple

import numpy as np
import torch


class Anchor(NamedTuple):
    """A Gaussian around the parameters: they are uncertain by `root @ z`, with z ~ N(0, I).

    Attributes:
        root: `(parameters, directions)`. Its columns are independent under the prior too.
        prior_share: Of the information along each column, how much is the prior's.
        error_size: Per output, the size of the errors that the plant was trained on.
        redundancy: How many neighbours repeat each of those. It is an array of one value.
        samples: How many the information stands for; likewise.
    """

    root: np.ndarray
    prior_share: np.ndarray
    error_size: np.ndarray
    redundancy: np.ndarray
    samples: np.ndarray

    @property
    def independent_error(self) -> np.ndarray:
        """The size of white errors that would tell as much."""
        return self.error_size * np.sqrt(self.redundancy)


def independent_columns(
    directions: np.ndarray, root: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """An anchor's `root` and `prior_share`.

    Args:
        directions: In the parameters.
        root: Of the covariance along those.
        precision: Of the prior along each.
    """
    shares, axes = np.linalg.eigh(root.T @ (precision[:, None] * root))
    return directions @ root @ axes, shares.clip(0, 1)


def inverse_root(information: np.ndarray) -> np.ndarray:
    """The triangular `R` for which `R @ R.T` is the matrix's inverse."""
    upper = torch.from_numpy(np.linalg.cholesky(information).T)
    return torch.linalg.solve_triangular(upper, torch.eye(len(upper)).to(upper), upper=True).numpy()
