"""The scales of GGUF's block types: a k-quant's D and M, and each group's search, in one launch each. All is float32.

`limits` holds the lowest and highest level, the same for a k-quant's integer scale, and the reach of D. A group has six
parameters: its scale, its lowest level, its scale and offset as the type stores them, D and M.
"""

import triton
import triton.language as tl
from torch import Tensor

from qpipe.kernels.device import require, require_shape
from qpipe.kernels.launch import Launch
from qpipe.kernels.solver_search import ends_of, winners
from qpipe.kernels.solver_step import EVEN, TABLE, by_rows, group_launch, own_lanes, round_within, with_sign_of

_SUPER_BLOCKS = 8  # of a program


@triton.jit
def _half(value: tl.tensor) -> tl.tensor:
    """A near FP16 number that is finite and not zero."""
    size = tl.minimum(tl.abs(value), 65504.0)
    tiny = tl.maximum(tl.ceil(size * 2.0**24), 1.0) * 2.0**-24
    return with_sign_of(tl.where(size < 2.0**-14, tiny, size.to(tl.float16).to(tl.float32)), value)


@triton.jit(do_not_specialize=["weights", "stride", "blocks", "blocks_a_row"])
def _super_scales(
    weights: tl.tensor,
    stride: tl.tensor,
    blocks: tl.tensor,
    blocks_a_row: tl.tensor,
    limits: tl.tensor,
    fitted: tl.tensor,
    BLOCKS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = 256 // GROUP
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    group, live = tl.arange(0, GROUPS)[None, :], block < blocks
    starts = weights + block // blocks_a_row * stride + block % blocks_a_row * 256 + group * GROUP
    own = tl.load(starts[:, :, None] + tl.arange(0, GROUP)[None, None, :], mask=live[:, :, None], other=0.0)
    low, high, most, reach = tl.min(own, 2), tl.max(own, 2), tl.load(limits + 3), tl.load(limits + 4)
    if OFFSET:
        scales, end = tl.div_rn(high - tl.minimum(low, 0.0), tl.load(limits + 1)), most
    else:
        scales, end = tl.div_rn(tl.where(-low >= high, low, high), tl.load(limits)), tl.load(limits + 2)
    first = tl.min(tl.where(tl.abs(scales) < tl.max(tl.abs(scales), 1)[:, None], GROUPS, group), 1)[:, None]
    widest = tl.sum(tl.where(group == first, scales, 0.0), 1)[:, None]
    deepest = tl.max(tl.where(low < 0, -low, 0.0), 1)[:, None]
    out = fitted + (block * GROUPS + group) * 6
    tl.store(out + 4, _half(tl.div_rn(widest * reach, end)), mask=live)
    tl.store(out + 5, _half(tl.div_rn(deepest * reach, most)), mask=live)


@triton.jit(do_not_specialize=["weights", "stride", "rows", "shared", "shared_stride"])
def _fit_blocks(
    weights: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    feedback: tl.tensor,
    importance: tl.tensor,
    shared: tl.tensor,
    shared_stride: tl.tensor,
    limits: tl.tensor,
    tries: tl.tensor,
    table: tl.tensor,
    fitted: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CANDIDATES: tl.constexpr,
    RULE: tl.constexpr,
    K_QUANT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    row, candidate = own_lanes(rows, ROWS, CANDIDATES)
    starts, tried = weights + row * stride, tries + candidate
    lowest, highest, least, most = tl.load(limits), tl.load(limits + 1), tl.load(limits + 2), tl.load(limits + 3)
    unit = tl.load(shared + row * shared_stride + 4)
    depth = tl.load(shared + row * shared_stride + 5)
    low, high = ends_of(starts, WIDTH, BLOCK)
    if OFFSET:
        low = tl.minimum(low, 0.0) if K_QUANT else low
        scales = tl.div_rn(high - low, highest) * tl.load(tried)
    else:
        scales = tl.div_rn(tl.where(-low >= high, low, high), tl.load(tried + 2 * CANDIDATES)) * tl.load(tried)
    if K_QUANT:
        whole = round_within(tl.div_rn(scales, unit), least, most)
        stored = tl.where(whole == 0, 1.0, whole)
        scales = stored * unit
    else:
        stored = _half(scales)
        scales = stored
    if OFFSET:
        offsets = (high + low) * 0.5 + (tl.load(tried + CANDIDATES) - highest * 0.5) * scales
        offsets = round_within(tl.div_rn(-offsets, depth), 0.0, most) if K_QUANT else _half(offsets)
        lows = tl.div_rn(-offsets * depth if K_QUANT else offsets, scales)
    else:
        offsets = tl.zeros_like(scales)
        lows = offsets + lowest
    steps = highest - lowest
    chosen = winners(starts, feedback, importance, scales, lows, steps, table, WIDTH, BLOCK, CANDIDATES, RULE)
    parameters = (scales, lows, stored, offsets, unit, depth)
    for place in tl.static_range(6):
        tl.store(fitted + row * 6 + place, parameters[place], mask=chosen)


def super_scales(weights: Tensor, limits: Tensor, group: int, offset: bool) -> Tensor:
    """[rows, groups, 6] of a k-quant, with D and M filled in."""
    rows, inputs = weights.shape
    require(weights.device)
    require_shape("weights", weights, rows, inputs + -inputs % 256)
    fitted, blocks = weights.new_zeros(rows, inputs // group, 6), rows * inputs // 256
    given = (*by_rows(weights), blocks, inputs // 256, limits, fitted)
    constants = {"BLOCKS": _SUPER_BLOCKS, "GROUP": group, "OFFSET": offset}
    Launch(_super_scales, (triton.cdiv(blocks, _SUPER_BLOCKS),), given, constants, warps=4)()
    return fitted


def fit_blocks(
    weights: Tensor,
    feedback: Tensor | None,
    importance: Tensor,
    shared: Tensor,
    limits: Tensor,
    tries: Tensor,
    table: Tensor | None,
    *,
    k_quant: bool,
    offset: bool,
) -> Tensor:
    """A group's parameters, [rows, 6], with the D and M of `shared`. There are 1, 2, 4... or 32 candidates.

    `tries` is [3, candidates]: a multiple of the scale; a shift, in steps; the level that the extreme weight takes.
    """
    require_shape("shared", shared, len(weights), 6)
    require_shape("table", table, 16)
    fitted, count, rule = weights.new_empty(len(weights), 6), tries.shape[1], EVEN if table is None else TABLE
    given = (feedback if count > 1 else None, importance, count, *by_rows(shared), limits, tries, table, fitted)
    group_launch(_fit_blocks, weights, *given, CANDIDATES=count, RULE=rule.value, K_QUANT=k_quant, OFFSET=offset)()
    return fitted
