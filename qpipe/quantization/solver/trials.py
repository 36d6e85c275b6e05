"""Chooses a layer's settings by trying them on some of its rows, and judging them on the held-back tokens."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qpipe.quantization.solver.coding import Coder, Schedule
from qpipe.quantization.solver.factor import Factor
from qpipe.quantization.solver.matrix import Matrix
from qpipe.quantization.solver.moments import Moments
from qpipe.quantization.solver.workers import product

_ROWS = 48  # of each matrix


class Trial:
    """A loss is the outputs' squared error, less the float weights' own, as a share of their size: one a matrix."""

    def __init__(self, matrices: Sequence[Matrix], fit: Moments, held: Moments, coder: Coder) -> None:
        chosen = [(matrix, matrix.every(_ROWS)) for matrix in matrices]
        samples = [matrix.rows(rows) for matrix, rows in chosen]
        self._weights, self._counts = torch.cat(samples), [len(sample) for sample in samples]
        self._hessian, self._coder = held.hessian, coder

        def pulls(moments: Moments) -> Tensor | None:
            found = [matrix.pull(rows, matrix.rows(rows), moments) for matrix, rows in chosen]
            return None if moments.cross is None else torch.cat([pull for pull in found if pull is not None])

        self._pull, self._held_pull = pulls(fit), pulls(held)
        self._sizes = self._by_matrix(self._weights.square() * held.hessian.diagonal())

    def rounding_errors(self, channels: Tensor | None = None) -> Tensor:
        """Of plain rounding, with the columns stored at these scales."""
        scaled = self._weights if channels is None else self._weights * channels
        groups = scaled.reshape(-1, self._coder.group(scaled.shape[1]))
        alike = torch.ones_like(groups[0])
        fitted = self._coder.fit(groups, None, alike, self._coder.frame(scaled).flatten(0, 1))
        errors = self._coder.code(groups, None, alike, fitted)[1].view_as(scaled) - scaled
        return errors if channels is None else errors / channels

    def expected(self, factor: Factor, rounding_errors: Tensor) -> list[float]:
        """Without coding: the losses if each column's own rounding error were the given one."""
        if factor.lower is None:
            return self.losses(rounding_errors)
        misses = rounding_errors.index_select(1, factor.order) * factor.lower.diagonal()
        if self._pull is not None:
            misses += factor.whiten(self._pull.index_select(1, factor.order))
        return self.losses(factor.unwhiten(misses).index_select(1, factor.order.argsort()))

    def coded(self, schedule: Schedule) -> list[float]:
        return self.losses(schedule.code(self._weights, self._pull, self._coder).values - self._weights)

    def losses(self, change: Tensor) -> list[float]:
        slope = product(change, self._hessian) - (0 if self._held_pull is None else 2 * self._held_pull)
        shares = [loss / (size or 1) for loss, size in zip(self._by_matrix(slope * change), self._sizes, strict=True)]
        return [share if math.isfinite(share) else math.inf for share in shares]

    def _by_matrix(self, values: Tensor) -> list[float]:
        return [float(rows.sum()) for rows in values.split(self._counts)]
