"""A Gram matrix that is stored as one triangle, for repeated products."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import spans
from torchsysid.kernels import Sum
from torchsysid.support.jit import jit
from torchsysid.support.linalg import allocate, product
from torchsysid.support.threads import spread

SHARES = 8  # the pieces that a product is cut into, for the workers


class SymmetricGram:
    """`K(X, X)`, as panels of rows that each start at the diagonal."""

    def __init__(self, kernel: Sum, X: Tensor) -> None:
        def panel(span: slice) -> tuple[slice, Tensor]:
            rest = X[span.start :]
            values = allocate(X, span.stop - span.start, len(rest))
            for part in spans(len(rest), len(rest) if X.is_cuda else 1024):
                values[:, part] = kernel.gram(X[span], rest[part])
            return span, values

        self.panels = list(spread(panel, spans(len(X), 1024 if X.is_cuda else 256)))

    def times(self, V: Tensor) -> Tensor:
        """`V @ K`."""
        return sum(spread(partial(self._share, V), range(SHARES)), torch.zeros_like(V))

    def _share(self, V: Tensor, first: int) -> Tensor:
        result = torch.zeros_like(V)
        if V.is_cpu and len(V) <= 4:
            for span, panel in self.panels[first::SHARES]:
                _add_both_ways(panel.numpy(), span.start, V.numpy(), result.numpy())
            return result
        for span, panel in self.panels[first::SHARES]:
            result[:, span] += product(V[:, span.start :], panel.T)
            result[:, span.stop :] += product(V[:, span], panel[:, len(panel) :])
        return result


@jit
def _add_both_ways(panel: np.ndarray, start: int, V: np.ndarray, result: np.ndarray) -> None:
    """Use each entry for both triangles at once: for few vectors, reading it is the whole cost."""
    size, stop = len(panel), start + len(panel)
    for i in range(size):
        for r in range(len(V)):
            row, v, total = panel[i], V[r, start:], 0.0
            for j in range(size):
                total += row[j] * v[j]
            result[r, start + i] += total
    # Four rows at a time keep the memory busy. Only the last panel, a square, has any left over.
    for i in range(0, size - 3, 4):
        a, b, c, d = panel[i, size:], panel[i + 1, size:], panel[i + 2, size:], panel[i + 3, size:]
        for r in range(len(V)):
            v, out, k = V[r, stop:], result[r, stop:], start + i
            va, vb, vc, vd = V[r, k], V[r, k + 1], V[r, k + 2], V[r, k + 3]
            sa = sb = sc = sd = 0.0
            for j in range(len(v)):
                sa, sb = sa + a[j] * v[j], sb + b[j] * v[j]
                sc, sd = sc + c[j] * v[j], sd + d[j] * v[j]
                out[j] += a[j] * va + b[j] * vb + c[j] * vc + d[j] * vd
            for offset, total in enumerate((sa, sb, sc, sd)):
                result[r, k + offset] += total
