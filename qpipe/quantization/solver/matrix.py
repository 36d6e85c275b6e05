"""A weight matrix as the solver reads it: some rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from qpipe.quantization.grid import Grid
from qpipe.quantization.solver.moments import Moments
from qpipe.quantization.solver.workers import product


@dataclass(frozen=True)
class Matrix:
    grid: Grid
    outputs: int
    rows: Callable[[slice], Tensor]  # of the float weights, on the workers' device
    writes_stream: bool = False  # its moments' D is the outputs' shortfall, not the drift of the inputs
    scale: float = 1.0  # of an FP8 matrix: fixed before any rounding

    def every(self, count: int) -> slice:
        return slice(None, None, math.ceil(self.outputs / count))

    def pull(self, rows: slice, weights: Tensor, moments: Moments) -> Tensor | None:
        """See `Schedule.code`."""
        if moments.cross is None:
            return None
        if self.writes_stream:
            return moments.cross[rows]
        return product(weights, moments.cross)
