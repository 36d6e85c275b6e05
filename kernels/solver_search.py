"""What the formats' scale searches share."""

import triton
import triton.language as tl

from qpipe.kernels.solver_step import code_lanes


@triton.jit
def ends_of(starts: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's least and greatest weight."""
    low = tl.full((starts.shape[0], BLOCK), float("inf"), tl.float32)
    high = tl.full((starts.shape[0], BLOCK), float("-inf"), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = tl.minimum(start + tl.arange(0, BLOCK), WIDTH - 1)[None, :]
        own = tl.load(starts[:, None] + column)
        low, high = tl.minimum(low, own), tl.maximum(high, own)
    return tl.min(low, 1), tl.max(high, 1)


@triton.jit
def winners(
    starts: tl.tensor,
    feedback: tl.tensor,
    importance: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    steps: tl.tensor,
    table: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CANDIDATES: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    """True in each row's lane of least loss; in the first, if several tie."""
    chosen = tl.full(scale.shape, 1, tl.int1)
    if CANDIDATES > 1:
        loss = code_lanes(starts, feedback, importance, scale, low, steps, table, None, None, WIDTH, BLOCK, RULE, False)
        losses, number = tl.reshape(loss, (loss.shape[0] // CANDIDATES, CANDIDATES)), tl.arange(0, CANDIDATES)[None, :]
        beaten = losses > tl.min(losses, 1)[:, None]  # not `==`, so that a row of NaN has a winner too
        chosen = tl.reshape(number == tl.min(tl.where(beaten, CANDIDATES, number), 1)[:, None], scale.shape)
    return chosen
