"""A weight matrix as the solver reads it: some rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from qpipe.formats import Format
from qpipe.solver.hessians import Hessians
from qpipe.solver.products import product


@dataclass(frozen=True)
class Matrix:
    format: Format
    outputs: int
    rows: Callable[[slice], Tensor]  # of the float weights, on the workers' device
    is_output: bool = False  # its Hessians' D is the outputs' shortfall, not the drift of the inputs
    amax: float = 0.0  # see `Format`
    guide: Tensor | None = None  # [tiles, rows, rows]: see `row_feedback`

    def every(self, count: int) -> slice:
        return slice(None, None, math.ceil(self.outputs / count))

    def drift(self, rows: slice, weights: Tensor, hessians: Hessians) -> Tensor | None:
        """See `Schedule.quantize`."""
        if hessians.cross is None:
            return None
        if self.is_output:
            return hessians.cross[rows]
        return product(weights, hessians.cross)
