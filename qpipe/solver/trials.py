"""Chooses a layer's settings by trying them on some of its rows, and judging them on the held-out tokens."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qpipe.solver.cholesky import Factor
from qpipe.solver.compensation import Schedule
from qpipe.solver.hessians import Hessians
from qpipe.solver.matrix import Matrix
from qpipe.solver.products import product

_ROWS = 48  # of each matrix


class Trial:
    """A loss is the outputs' squared error, less the float weights' own, as a share of their size: one a matrix."""

    def __init__(self, matrices: Sequence[Matrix], fit: Hessians, held: Hessians) -> None:
        chosen = [(matrix, matrix.every(_ROWS)) for matrix in matrices]
        samples = [matrix.rows(rows) for matrix, rows in chosen]
        self._weights, self._counts = torch.cat(samples), [len(sample) for sample in samples]
        self._hessian, self._format, self._amax = held.hessian, matrices[0].format, matrices[0].amax

        def drifts(hessians: Hessians) -> Tensor | None:
            found = [matrix.drift(rows, matrix.rows(rows), hessians) for matrix, rows in chosen]
            return None if hessians.cross is None else torch.cat([drift for drift in found if drift is not None])

        self._drift, self._held_drift = drifts(fit), drifts(held)
        self._sizes = self._by_matrix(self._weights.square() * held.hessian.diagonal())

    def rounding_errors(self, channels: Tensor | None = None) -> Tensor:
        """Of plain rounding, with the columns stored at these scales."""
        scaled = self._weights if channels is None else self._weights * channels
        groups = scaled.reshape(-1, self._format.group(scaled.shape[1]))
        alike = torch.ones_like(groups[0])
        scales = self._format.fit(groups, None, alike, self._format.shared(scaled, self._amax).flatten(0, 1), False)
        errors = self._format.round(groups, None, alike, scales)[1].view_as(scaled) - scaled
        return errors if channels is None else errors / channels

    def expected(self, factor: Factor, rounding_errors: Tensor) -> list[float]:
        """Without rounding anew: the losses if each column's own rounding error were the given one."""
        if factor.lower is None:
            return self.losses(rounding_errors)
        misses = rounding_errors.index_select(1, factor.order) * factor.lower.diagonal()
        if self._drift is not None:
            misses += factor.whiten(self._drift.index_select(1, factor.order))
        return self.losses(factor.unwhiten(misses).index_select(1, factor.order.argsort()))

    def compensated(self, schedule: Schedule) -> list[float]:
        return self.losses(
            schedule.quantize(self._weights, self._drift, self._format, False, self._amax).values - self._weights
        )

    def losses(self, change: Tensor) -> list[float]:
        slope = product(change, self._hessian) - (0 if self._held_drift is None else 2 * self._held_drift)
        shares = [loss / (size or 1) for loss, size in zip(self._by_matrix(slope * change), self._sizes, strict=True)]
        return [share if math.isfinite(share) else math.inf for share in shares]

    def _by_matrix(self, values: Tensor) -> list[float]:
        return [float(rows.sum()) for rows in values.split(self._counts)]
