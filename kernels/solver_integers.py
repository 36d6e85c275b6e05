"""The scale search for evenly spaced integers with an FP16 scale, in one launch. All is float32."""

import triton
import triton.language as tl
from torch import Tensor

from qpipe.kernels.solver_search import ends_of, winners
from qpipe.kernels.solver_step import EVEN, group_launch, own_lanes, round_within


@triton.jit(do_not_specialize=["weights", "stride", "rows", "steps"])
def _fit_integers(
    weights: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    feedback: tl.tensor,
    importance: tl.tensor,
    multiples: tl.tensor,
    steps: tl.tensor,
    fitted: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CANDIDATES: tl.constexpr,
    SYMMETRIC: tl.constexpr,
) -> None:
    row, candidate = own_lanes(rows, ROWS, CANDIDATES)
    starts, span = weights + row * stride, steps.to(tl.float32)
    low, high = ends_of(starts, WIDTH, BLOCK)
    low, high, bottom = tl.minimum(low, 0.0), tl.maximum(high, 0.0), (span + 1) * -0.5
    plain = tl.div_rn(tl.where(-low >= high, low, high), bottom) if SYMMETRIC else tl.div_rn(high - low, span)
    exact = plain * tl.load(multiples + candidate)
    sizes = tl.minimum(tl.maximum(tl.abs(exact), 2.0**-24), 65504.0)  # FP16's range
    scales = sizes.to(tl.float16).to(tl.float32) * tl.where(exact < 0, -1.0, 1.0)  # positive for -0, as on the CPU
    if SYMMETRIC:
        lows = tl.zeros_like(scales) + bottom
    else:  # the levels are centred on the weights' range
        lows = round_within(tl.div_rn(high + low, 2 * scales) - span * 0.5, -span, 0.0)
    chosen = winners(starts, feedback, importance, scales, lows, span, None, WIDTH, BLOCK, CANDIDATES, EVEN)
    tl.store(fitted + row * 2, scales, mask=chosen)
    tl.store(fitted + row * 2 + 1, lows, mask=chosen)


def fit_integers(
    weights: Tensor, feedback: Tensor | None, importance: Tensor, multiples: Tensor, bits: int, symmetric: bool
) -> Tensor:
    """[rows, 2]: the scale and the lowest level. It tries `multiples` of plain rounding's scale: 1, 2, 4... or 32."""
    fitted, count = weights.new_empty(len(weights), 2), len(multiples)
    given = (feedback if count > 1 else None, importance, count, multiples, 2**bits - 1, fitted)
    group_launch(_fit_integers, weights, *given, CANDIDATES=count, SYMMETRIC=symmetric)()
    return fitted
