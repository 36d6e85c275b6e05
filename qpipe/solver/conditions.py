"""The numerical trouble that a layer was solved through. `qpipe.report.solver` puts each key into words."""

from collections.abc import Iterable

import torch
from torch import Tensor

from qpipe.solver.cholesky import Factor, damped_diagonal
from qpipe.solver.hessians import Statistics

LARGEST_HALF = 65504.0
_OUTLIER = 1000  # times the median channel
_EXPLAINED = 0.02  # of the median column is left once the other columns are known


def of_inputs(seen: Statistics) -> list[str]:
    diagonal = seen.fit.hessian.diagonal() + seen.held.hessian.diagonal()
    live = diagonal[diagonal > 0].sort().values
    met = {
        "few_tokens": seen.tokens < len(diagonal),
        "dead_channels": len(live) < len(diagonal),
        "outliers": len(live) > 0 and float(live[-1]) > _OUTLIER**2 * float(live[len(live) // 2]),
    }
    return [key for key, holds in met.items() if holds]


def is_singular(hessian: Tensor, factor: Factor | None, damping: float) -> bool:
    """Whether little but the damping holds the factor up."""
    if factor is None:
        return True
    own = hessian.diagonal()[factor.order]
    left = factor.importance - (damped_diagonal(hessian, damping)[factor.order] - own)
    return int((left <= _EXPLAINED * own).sum()) > len(own) // 2


def has_constant_rows(weights: Tensor) -> bool:
    return bool((weights.amin(1) == weights.amax(1)).any())


def passes_half(activations: Iterable[Tensor]) -> bool:
    ends = [end for own in activations for end in own.aminmax()]
    return bool(ends) and not float(torch.stack(ends).abs().max()) <= LARGEST_HALF
