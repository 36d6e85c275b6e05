"""Rounds a group of columns at the scales that were chosen for it, in any format. All is float32."""

import triton
import triton.language as tl
from torch import Tensor

from qpipe.kernels.device import require_shape
from qpipe.kernels.solver_step import E4M3, EVEN, TABLE, by_rows, code_lanes, group_launch, own_lanes


@triton.jit(do_not_specialize=["weights", "stride", "rows", "scales", "scales_stride", "steps"])
def _round(
    weights: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    feedback: tl.tensor,
    importance: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    steps: tl.tensor,
    table: tl.tensor,
    codes: tl.tensor,
    values: tl.tensor,
    losses: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    RULE: tl.constexpr,
    SIGNED: tl.constexpr,
) -> None:
    row, _ = own_lanes(rows, ROWS, 1)
    scale = tl.load(scales + row * scales_stride)
    low = tl.load(scales + row * scales_stride + 1) if RULE == EVEN else tl.zeros_like(scale)
    loss = code_lanes(
        weights + row * stride,
        feedback,
        importance,
        scale,
        low,
        steps.to(tl.float32),
        table,
        codes + row * WIDTH,
        values + row * WIDTH,
        WIDTH,
        BLOCK,
        RULE,
        SIGNED,
    )
    tl.store(losses + row, loss)


def round_group(
    weights: Tensor,
    feedback: Tensor | None,
    importance: Tensor,
    scales: Tensor,
    *,
    steps: int = 0,
    table: Tensor | None = None,
    signed: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the values that they stand for, and the losses [rows, 1]. A row of `scales` starts with its scale.

    The levels are `table`'s 16; or run `steps` up from a row's second number in `scales`; or, with neither, are E4M3's.
    Codes count from the lowest level, but `signed` ones and E4M3's are the levels themselves.
    """
    rule = TABLE if table is not None else EVEN if steps else E4M3
    require_shape("scales", scales, len(weights), max(scales.shape[-1], 2 if rule is EVEN else 1))
    require_shape("table", table, 16)
    found = weights.new_empty(weights.shape), weights.new_empty(weights.shape), weights.new_empty(len(weights), 1)
    given = (*by_rows(scales), steps, table, *found)
    group_launch(_round, weights, feedback, importance, 1, *given, RULE=rule.value, SIGNED=signed)()
    return found
