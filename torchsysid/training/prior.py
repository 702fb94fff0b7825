"""A Gaussian prior on the parameters, whose precision is learnt from the evidence."""

from typing import NamedTuple

import torch
from torch import Tensor

LOOSEST, TIGHTEST = 1e-6, 1e6
REVISIONS = 6  # that take a learnt precision from its first guess to where training left it


class Prior(NamedTuple):
    """It regularises the parameters that the data does not determine.

    Attributes:
        mean: Of the flattened parameters.
        precision: Of each coordinate, one over its variance; where it is learnt, the first guess.
            Where it is infinite, training leaves the coordinate alone.
        groups: Coordinates with the same positive number share a precision that is learnt.
        strength: The factor by which the noise is taken to exceed its estimate.
        directions: If given, the coordinates are the amounts of these columns in
            `parameters - mean`, and training moves along them only.
        inverse: The pseudo-inverse of `directions`.
    """

    mean: Tensor
    precision: Tensor
    groups: Tensor
    strength: float = 1.0
    directions: Tensor | None = None
    inverse: Tensor | None = None

    def coordinates(self, parameters: Tensor) -> Tensor:
        """The distance from the mean, along each coordinate."""
        offset = parameters - self.mean
        return offset if self.inverse is None else self.inverse @ offset

    def revised(
        self, precision: Tensor, offset: Tensor, curvature: Tensor, descent: Tensor, noise: float
    ) -> Tensor:
        """One of MacKay's steps towards the precisions that make the data most probable.

        A group's precision becomes the number of its coordinates that the data determines, over
        their sum of squares, both at the optimum of the local quadratic model.
        """
        stiffness = noise * precision
        system = curvature + (stiffness + 1e-13 * curvature.diagonal()).diag()
        factor, failed = torch.linalg.cholesky_ex(system)
        if failed:
            return precision
        covariance = torch.cholesky_inverse(factor)
        optimum = offset + covariance @ (descent - stiffness * offset)
        parts = torch.stack([1 - stiffness * covariance.diagonal(), optimum.square()], 1)
        sums = parts.new_zeros(len(parts) + 1, 2).index_add_(0, self.groups, parts)[self.groups]
        wanted = (sums[:, 0] / sums[:, 1]).nan_to_num(TIGHTEST).clamp(precision / 5, precision * 5)
        return torch.where(self.groups > 0, wanted.clamp(LOOSEST, TIGHTEST), precision)

    def effective(self, parameters: Tensor, normal: Tensor, noise: float) -> float:
        """MacKay's count of the parameters that the data determines, and not this prior.

        Args:
            parameters: Trained ones, flattened.
            normal: Their normal equations, as an `Objective` gives them.
            noise: The errors' variance, before it is multiplied by `strength`.
        """
        curvature, descent = normal[:-1, :-1], normal[-1, :-1]
        precision, offset, noise = (
            self.precision,
            self.coordinates(parameters),
            self.strength * noise,
        )
        for _ in range(REVISIONS if noise and self.groups.any() else 0):
            precision = self.revised(precision, offset, curvature, descent, noise)
        free = precision.isfinite()
        spread = (noise * precision[free] + 1e-100).rsqrt()
        ratios = torch.linalg.eigvalsh(curvature[free][:, free] * spread * spread[:, None])
        return float((ratios.clamp(min=0) / (1 + ratios.clamp(min=0))).sum())
