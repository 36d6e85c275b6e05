"""The solver's inner loop, which every format's kernels share: codes one group of columns with error feedback.

Columns are coded last first. A column's error e moves each column j before it by e * feedback[column, j], and its loss
is importance[column] times the square of what its level misses. No sum depends on the launch, so results repeat.

A lane is a row with one candidate scale. With feedback, the columns go 16 at a time: a thread holds its lane's 16, so
that coding them takes no exchange between threads, and their errors reach the columns before them by tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qpipe.errors import refusal
from qpipe.kernels.device import INTERPRETED, require, require_shape
from qpipe.kernels.launch import Launch
from qpipe.kernels.quantize_rows import round_even

WIDEST = 128  # with feedback: a group is held in registers
# The levels: steps of 1 from the lowest, which may be a fraction; the 16 entries of a rising table; FP8's numbers.
EVEN, TABLE, E4M3 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_FED_BLOCK, _PLAIN_TILE = 16, 2048


@triton.jit
def with_sign_of(size: tl.tensor, signed: tl.tensor) -> tl.tensor:
    sign = signed.to(tl.int32, bitcast=True) >> 31 << 31
    return (size.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def round_within(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return round_even(tl.minimum(tl.maximum(x, least), most))


@triton.jit
def own_lanes(rows: tl.tensor, ROWS: tl.constexpr, CANDIDATES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and the candidate of each of the program's lanes. Spare lanes repeat the last row, and need no mask.

    Lanes are a flat run: from tiles of [rows, candidates], Triton derives layouts that repeat work in threads.
    """
    lane = tl.arange(0, ROWS * CANDIDATES)
    return tl.minimum(tl.program_id(0) * ROWS + lane // CANDIDATES, rows - 1).to(tl.int64), lane % CANDIDATES


@triton.jit
def _nearest(
    wanted: tl.tensor,
    scale: tl.tensor,
    inverse: tl.tensor,
    low: tl.tensor,
    steps: tl.tensor,
    table: tl.tensor,
    RULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The level, and its number counted from the lowest. An E4M3 level is its own number."""
    if RULE == EVEN:
        number = round_within(tl.fma(wanted, inverse, -low), 0.0, steps)
        level = low + number
    elif RULE == TABLE:
        ratio, number, below = wanted * inverse, tl.zeros_like(wanted), tl.load(table)
        level = number + below
        for entry in tl.static_range(1, 16):
            above = tl.load(table + entry)
            passed = ratio > (below + above) * 0.5
            level, number, below = tl.where(passed, above, level), tl.where(passed, entry, number), above
    else:
        ratio = tl.div_rn(wanted, scale)
        size = tl.minimum(tl.abs(ratio), 448.0)
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 121)  # 121: the smallest normal E4M3
        carrier = ((exponent + 20) << 23).to(tl.float32, bitcast=True)  # float32 has E4M3's steps at this size
        level = with_sign_of((size + carrier) - carrier, ratio)
        number = level
    return level, number


@triton.jit
def _columns_of(block: tl.tensor) -> tl.tuple:
    parts = (tl.reshape(block, (block.shape[0], 2, 2, 2, 2)),)
    for depth in tl.static_range(4):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for part in tl.static_range(1 << depth):
            even, odd = tl.split(parts[part])
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def _block_of(parts: tl.tuple) -> tl.tensor:
    for depth in tl.static_range(3, -1, -1):
        pairs: tl.tuple = ()
        for part in tl.static_range(1 << depth):
            pairs += (tl.join(parts[part], parts[part + (1 << depth)]),)
        parts = pairs
    return tl.reshape(parts[0], (parts[0].shape[0], 16))


@triton.jit
def _fed_within(
    own: tl.tensor,
    wanted: tl.tensor,
    corner: tl.tensor,
    scale: tl.tensor,
    inverse: tl.tensor,
    low: tl.tensor,
    steps: tl.tensor,
    table: tl.tensor,
    STRIDE: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    """Each of 16 columns at the value that it is coded from. `corner` points to their feedback to each other."""
    owns, starts = _columns_of(own), _columns_of(wanted)
    errors: tl.tuple = ()
    values: tl.tuple = ()
    for at in tl.static_range(15, -1, -1):
        value = starts[at]
        for later in tl.static_range(15, at, -1):
            value += errors[15 - later] * tl.load(corner + (later * STRIDE + at))
        level, _ = _nearest(value, scale, inverse, low, steps, table, RULE)
        errors += (owns[at] - level * scale,)
        values = (value,) + values  # noqa: RUF005 (Triton has no starred expressions)
    return _block_of(values)


@triton.jit
def code_lanes(
    starts: tl.tensor,
    feedback: tl.tensor,
    importance: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    steps: tl.tensor,
    table: tl.tensor,
    codes: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    RULE: tl.constexpr,
    SIGNED: tl.constexpr,
) -> tl.tensor:
    """Each lane's loss. `starts` point to the lanes' weights; `codes` and `values` to their results, or are None.

    A code is the level if `SIGNED`, else the level's number.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    STRIDE: tl.constexpr = BLOCKS * BLOCK
    inverse, place = tl.div_rn(1.0, scale), tl.arange(0, BLOCK)
    nothing = tl.zeros((scale.shape[0], BLOCK), tl.float32)
    loss = nothing if feedback is None else tl.zeros_like(scale)[:, None]  # with feedback, registers are scarce
    carried: tl.tuple = ()  # what the blocks have taken on, the next one to be coded first
    for _ in tl.static_range(1 if feedback is None else BLOCKS):
        carried += (nothing,)
    for done in range(BLOCKS):
        start = (BLOCKS - 1 - done) * BLOCK
        column = start + place[None, :]
        inside = column < WIDTH
        own = tl.load(starts[:, None] + column, mask=inside, other=0.0)
        wanted = own
        if feedback is not None:
            corner = feedback + start * (STRIDE + 1)
            wanted = _fed_within(own, own + carried[0], corner, scale, inverse, low, steps, table, STRIDE, RULE)
        level, number = _nearest(wanted, scale[:, None], inverse[:, None], low[:, None], steps, table, RULE)
        stored = level * scale[:, None]
        miss = wanted - stored
        costs = tl.load(importance + column, mask=inside, other=0.0) * miss * miss
        loss += costs if feedback is None else tl.sum(costs, 1)[:, None]
        if codes is not None:
            tl.store(codes[:, None] + column, level if SIGNED else number, mask=inside)
            tl.store(values[:, None] + column, stored, mask=inside)
        if feedback is not None:
            errors = own - stored
            moved: tl.tuple = ()
            for back in tl.static_range(1, BLOCKS):
                taken = carried[back]
                if start >= back * BLOCK:
                    shares = tl.load(corner + (place[:, None] * STRIDE + place[None, :] - back * BLOCK))
                    taken = tl.dot(errors, shares, taken, input_precision="tf32x3")
                moved += (taken,)
            carried = moved + (nothing,)  # noqa: RUF005
    return tl.sum(loss, 1)


def by_rows(matrix: Tensor) -> tuple[Tensor, int]:
    """The matrix and its row stride. It is copied only if a row's numbers are not adjacent."""
    matrix = matrix if matrix.shape[1] == 1 or matrix.stride(1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0)


def group_launch(
    kernel: triton.JITFunction,
    weights: Tensor,
    feedback: Tensor | None,
    importance: Tensor,
    candidates: int,
    *arguments: Tensor | int | None,
    **constants: object,
) -> Launch:
    """Of a kernel that takes weights, stride, rows, feedback, importance, `arguments`, and WIDTH, ROWS and BLOCK."""
    rows, width = weights.shape
    require(weights.device)
    require_shape("feedback", feedback, width, width)
    require_shape("importance", importance, width)
    if feedback is None:
        block = min(max(1 << (width - 1).bit_length(), _FED_BLOCK), WIDEST)
        lanes, warps = _PLAIN_TILE // block, 4
    elif width > WIDEST:
        raise refusal(f"feedback inside a group of {width} columns is too wide.", f"pass at most {WIDEST} at a time.")
    else:
        # One candidate makes too few lanes to fill a GPU, and storing its results needs registers.
        block, lanes, warps = _FED_BLOCK, 16 if candidates == 1 else 32, 1
        if spare := -width % block:
            feedback = torch.nn.functional.pad(feedback, (0, spare, 0, spare))
        feedback = feedback.contiguous()
    each = max((1024 if INTERPRETED else lanes) // candidates, 1)  # the interpreter's time goes by the program
    given = (*by_rows(weights), rows, feedback, importance.contiguous(), *arguments)
    return Launch(kernel, (-(-rows // each),), given, {"WIDTH": width, "ROWS": each, "BLOCK": block} | constants, warps)


def solver_step_reference(
    weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor, lowest: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """For whole levels: the losses [rows, candidates], and the levels [rows, width] if there is one candidate.

    `scales` and `lowest` are [rows, candidates]; a candidate's levels run from its lowest to that plus `steps`.
    """
    wanted = weights[:, None].repeat(1, scales.shape[1], 1)
    scale, inverse, low = scales[..., None], scales.reciprocal()[..., None], lowest[..., None]
    for at in range(weights.shape[1] - 1, 0, -1) if feedback is not None else ():
        level = (wanted[..., at, None] * inverse).clamp(low, low + steps).round()
        assert feedback is not None
        wanted[..., :at] += (weights[:, None, at, None] - level * scale) * feedback[at, :at]
    levels = (wanted * inverse).clamp(low, low + steps).round()
    losses = (importance * (wanted - levels * scale).square()).sum(2)
    return losses, levels[:, 0] if scales.shape[1] == 1 else weights.new_empty(0, 0)
