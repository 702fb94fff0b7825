"""One sample of the state estimator, written once for every kind of array."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchsysid.support.algebra import Algebra

# The spike limit is this many times the recent innovations. An error that persists raises the
# limit by this factor at each sample, so a step of 200 noise deviations passes at its fourth.
WIDENING = 4.0
# What is left of a raised limit after an ordinary sample. It forgets a spike within 7 samples.
NARROWING = 0.8

PlantStep = Callable[[Any, Any], tuple[Any, Any]]  # `(x, u) -> (y, next x)`


class Recursion(NamedTuple):
    """The estimator's constants. Its state is `[x, d, limit, gap]`, and vectors are rows.

        y, x ← plant(x, u)
        prediction = y + d @ output
        e = measured - prediction, clipped to ±limit; 0 if there is no measurement
        [x, d] ← [x + d @ coupling, d @ transition] + e @ gain(gap)

    `x` is the plant's state, `d` that of the disturbances, and `e` the innovation. An output's
    `gap` counts the samples since it was last measured.

    Attributes:
        gains: A row for each range of gaps and each output, with the outputs changing fastest.
        shortest_gaps: For each of those rows, where its range starts; it ends at `longest_gaps`.
        least_limit: The spike limit of each output never falls below it.
    """

    output: Any
    coupling: Any
    transition: Any
    gains: Any
    shortest_gaps: Any
    longest_gaps: Any
    least_limit: Any

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The lengths of `x`, `d`, `limit` and `gap`."""
        n_d, n_y = self.output.shape
        return self.coupling.shape[1], n_d, n_y, n_y

    def step(self, plant: PlantStep, state: Any, u: Any, algebra: Algebra) -> tuple[Any, Any]:
        """The prediction and the next state, without a measurement."""
        x, d, limit, gap = self._parts(state, algebra)
        prediction, estimate = self._predicted(plant, x, d, u, algebra)
        return prediction, algebra.join([estimate, limit, gap + 1.0])

    def update(self, plant: PlantStep, state: Any, u: Any, measured: Any, algebra: Algebra) -> Any:
        """The next state, with a measurement in which NaN marks a missing output."""
        x, d, limit, gap = self._parts(state, algebra)
        prediction, estimate = self._predicted(plant, x, d, u, algebra)

        error, zero = measured - prediction, gap * 0.0
        seen = algebra.larger(error, -error) > -1.0  # false only for NaN
        clipped = algebra.larger(algebra.smaller(error, limit), -limit)
        innovation = algebra.where(seen, clipped, zero)
        estimate = estimate + self._correction(innovation, gap, algebra)

        size = algebra.larger(innovation, -innovation)
        recent = algebra.larger(size * WIDENING, limit * NARROWING)
        limit = algebra.where(seen, algebra.larger(recent, self.least_limit), limit)
        return algebra.join([estimate, limit, algebra.where(seen, zero, gap + 1.0)])

    def _parts(self, state: Any, algebra: Algebra) -> list[Any]:
        parts, start = [], 0
        for size in self.sizes:
            parts.append(algebra.pick(state, np.arange(start, start + size)))
            start += size
        return parts

    def _predicted(
        self, plant: PlantStep, x: Any, d: Any, u: Any, algebra: Algebra
    ) -> tuple[Any, Any]:
        """The prediction, and the next `[x, d]` if the innovation is zero."""
        y, x = plant(x, u)
        return y + d @ self.output, algebra.join([x + d @ self.coupling, d @ self.transition])

    def _correction(self, innovation: Any, gap: Any, algebra: Algebra) -> Any:
        """Each output's innovation, times the gain for the range that its gap is in."""
        output_of_row = np.arange(len(self.gains)) % self.output.shape[1]
        innovation, gap = algebra.pick(innovation, output_of_row), algebra.pick(gap, output_of_row)
        zero = gap * 0.0
        long_enough = algebra.where(gap > self.shortest_gaps, innovation, zero)
        return algebra.where(gap > self.longest_gaps, zero, long_enough) @ self.gains
