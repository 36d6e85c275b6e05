"""The solver's inner loop: codes one group of columns with error feedback, for every row and candidate scale at once.

Columns are coded last first. A column's error e moves each column j before it by e * feedback[column, j], and its loss
is importance[column] times the square of what its level misses. No sum depends on the launch, so results repeat.
"""

import triton
import triton.language as tl
from torch import Tensor

from qpipe.errors import refusal
from qpipe.kernels.device import require, require_shape
from qpipe.kernels.launch import Launch
from qpipe.kernels.quantize_rows import round_even

WIDEST = 128  # with feedback: a group is held in registers
_LANES, _WARPS = 32, 4  # a lane is a row with one of its candidates


@triton.jit
def _step(
    weights: tl.tensor,
    feedback: tl.tensor,
    importance: tl.tensor,
    scales: tl.tensor,
    lowest: tl.tensor,
    losses: tl.tensor,
    levels: tl.tensor,
    lanes: tl.tensor,
    WIDTH: tl.constexpr,
    CANDIDATES: tl.constexpr,
    STEPS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    live = (lane < lanes)[:, None]
    scale = tl.load(scales + lane[:, None], mask=live, other=1.0)
    low = tl.load(lowest + lane[:, None], mask=live, other=0.0)
    inverse = tl.div_rn(tl.full((LANES, 1), 1.0, tl.float32), scale)
    loss = tl.zeros((LANES,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        place, inside = (lane // CANDIDATES)[:, None] * WIDTH + column, column < WIDTH
        own = tl.load(weights + place, mask=live & inside, other=0.0)
        wanted = own
        if feedback is not None:  # only columns before the coded one move, so each ends at the value it was coded from
            for done in range(WIDTH - 1):
                at = WIDTH - 1 - done
                value = tl.sum(tl.where(column == at, wanted, 0.0), 1)[:, None]
                error = tl.load(weights + (lane // CANDIDATES)[:, None] * WIDTH + at, mask=live, other=0.0)
                error -= round_even(tl.minimum(tl.maximum(value * inverse, low), low + STEPS)) * scale
                wanted += error * tl.load(feedback + at * WIDTH + column, mask=column < at, other=0.0)
        level = round_even(tl.minimum(tl.maximum(wanted * inverse, low), low + STEPS))
        miss = wanted - level * scale
        loss += tl.sum(tl.load(importance + column, mask=inside, other=0.0) * miss * miss, 1)
        if CANDIDATES == 1:
            tl.store(levels + place, level, mask=live & inside)
    tl.store(losses + lane, loss, mask=lane < lanes)


def solver_step(
    weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor, lowest: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """The losses [rows, candidates], and the levels [rows, width] if there is one candidate. All is float32.

    `scales` and `lowest` are [rows, candidates]; a candidate's levels run from its lowest to that plus `steps`.
    """
    (rows, width), candidates = weights.shape, scales.shape[-1]
    require(weights.device)
    require_shape("feedback", feedback, width, width)
    require_shape("importance", importance, width)
    require_shape("scales", scales, rows, candidates)
    require_shape("lowest", lowest, rows, candidates)
    if feedback is not None and width > WIDEST:
        raise refusal(f"feedback inside a group of {width} columns is too wide.", f"pass at most {WIDEST} at a time.")
    losses, levels = (
        weights.new_empty(rows, candidates),
        weights.new_empty((rows, width) if candidates == 1 else (0, 0)),
    )
    given = (weights, feedback, importance, scales, lowest)
    if rows:
        launch_of(*(None if item is None else item.contiguous() for item in given), losses, levels, steps=steps)()
    return losses, levels


def solver_step_reference(
    weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor, lowest: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    wanted = weights[:, None].repeat(1, scales.shape[1], 1)
    scale, inverse, low = scales[..., None], scales.reciprocal()[..., None], lowest[..., None]
    for at in range(weights.shape[1] - 1, 0, -1) if feedback is not None else ():
        level = (wanted[..., at, None] * inverse).clamp(low, low + steps).round()
        assert feedback is not None
        wanted[..., :at] += (weights[:, None, at, None] - level * scale) * feedback[at, :at]
    levels = (wanted * inverse).clamp(low, low + steps).round()
    losses = (importance * (wanted - levels * scale).square()).sum(2)
    return losses, levels[:, 0] if scales.shape[1] == 1 else weights.new_empty(0, 0)


def launch_of(*tensors: Tensor | None, steps: int) -> Launch:
    """`tensors` are the kernel's own, in its order."""
    weights, scales = tensors[0], tensors[3]
    assert weights is not None and scales is not None
    width = weights.shape[1]
    block = min(max(1 << (width - 1).bit_length(), 2), WIDEST)
    constants = {"WIDTH": width, "CANDIDATES": scales.shape[1], "STEPS": steps, "LANES": _LANES, "BLOCK": block}
    return Launch(_step, (triton.cdiv(scales.numel(), _LANES),), (*tensors, scales.numel()), constants, _WARPS)
