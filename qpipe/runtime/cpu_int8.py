"""Float32 activations times 8-bit weights on a CPU, in loops that Numba compiles: w = scale * (code - zero).

torch's own 8-bit kernel takes neither groups nor zero points, and is vectorised for bfloat16 only.

Codes are int8 [panels, inputs, 16]: a panel's 16 outputs lie side by side, as one vector. Scales (float32) and zero
points (int8) are [groups, outputs]. The outputs are padded to whole blocks of four panels.
"""

import threading
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from qpipe.checkpoint.tensors import Array

PANEL = 16
BLOCK = 4 * PANEL  # outputs that one thread takes at a time, so the sums do not depend on the number of threads
_one_launch = threading.Lock()  # some of Numba's thread pools end the process if two threads use them at once


def _tile(tokens: int, panels: int) -> Any:
    """Adds one group's part to a tile of `out`. Numba's own loops do not keep a tile's sums in registers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        (operands, *_), (_, token, panel, group, start, stop) = signature.args, values
        arrays = list(zip(operands, cgutils.unpack_tuple(builder, values[0]), strict=True))
        rows, totals, codes, scales, zeros, out = (
            (kind, context.make_array(kind)(context, builder, own)) for kind, own in arrays
        )
        floats, index = ir.VectorType(ir.FloatType(), PANEL), token.type
        fused = {"flags": ["contract"]}

        def at(array: Any, *place: Any, lanes: int = PANEL) -> Any:
            pointer = cgutils.get_item_pointer(context, builder, *array, place)
            return builder.bitcast(pointer, ir.VectorType(context.get_data_type(array[0].dtype), lanes).as_pointer())

        def load(array: Any, *place: Any) -> Any:
            own = builder.load(at(array, *place), align=1)
            return own if own.type == floats else builder.sitofp(own, floats)

        def repeated(array: Any, *place: Any) -> Any:
            own = builder.load(at(array, *place, lanes=1), align=1)
            return builder.shuffle_vector(own, own, ir.VectorType(ir.IntType(32), PANEL)(None))

        def plus_product(total: Any, first: Any, second: Any) -> Any:
            return builder.fadd(total, builder.fmul(first, second, **fused), **fused)

        own_tokens = [builder.add(token, index(number)) for number in range(tokens)]
        own_panels = [builder.add(panel, index(number)) for number in range(panels)]
        sums = [[cgutils.alloca_once_value(builder, floats(None)) for _ in own_panels] for _ in own_tokens]
        with cgutils.for_range_slice(builder, start, stop, index(1)) as (column, _):
            weights = [load(codes, own, column, index(0)) for own in own_panels]
            for row, slots in zip(own_tokens, sums, strict=True):
                value = repeated(rows, row, column)
                for slot, weight in zip(slots, weights, strict=True):
                    builder.store(plus_product(builder.load(slot), value, weight), slot)
        for row, slots in zip(own_tokens, sums, strict=True):
            for own, slot in zip(own_panels, slots, strict=True):
                output = builder.mul(own, index(PANEL))
                steps = plus_product(
                    builder.load(slot), builder.fneg(repeated(totals, row, group)), load(zeros, group, output)
                )
                total = plus_product(load(out, row, output), steps, load(scales, group, output))
                builder.store(total, at(out, row, output), align=1)

    @intrinsic
    def tile(_: Any, operands: Any, token: Any, panel: Any, group: Any, start: Any, stop: Any) -> Any:
        return numba.void(operands, *[numba.intp] * 5), emit

    return tile


# Tokens by panels. Each has 8 to 12 of AVX2's 16 registers as sums: enough to hide the latency of adding to them.
_6_BY_1, _4_BY_1, _2_BY_2, _1_BY_4 = _tile(6, 1), _tile(4, 1), _tile(2, 2), _tile(1, 4)


@numba.njit(nogil=True, cache=True, fastmath={"reassoc"})
def _totals(rows: Array, size: int, groups: int) -> Array:
    """Of each group's inputs, which its zero points multiply."""
    totals = np.empty((len(rows), groups), np.float32)
    for token in range(len(rows)):
        for group in range(groups):
            own, total = rows[token, group * size : (group + 1) * size], np.float32(0)
            for at in range(len(own)):
                total += own[at]
            totals[token, group] = total
    return totals


@numba.njit(nogil=True, cache=True)
def _sums(rows: Array, codes: Array, scales: Array, zeros: Array, size: int, out: Array, first: int, last: int) -> None:
    (tokens, inputs), groups = rows.shape, len(scales)
    operands = (rows, _totals(rows, size, groups), codes, scales, zeros, out)
    for panel in range(4 * first, 4 * last, 4):
        token = 0
        while token < tokens:
            left = tokens - token
            height = 6 if left >= 6 and left != 8 else 4 if left >= 4 else min(left, 2)
            for group in range(groups):
                start, stop = group * size, min((group + 1) * size, inputs)
                for own in range(panel, panel + 4, max(1, 4 // height)):
                    if height == 6:
                        _6_BY_1(operands, token, own, group, start, stop)
                    elif height == 4:
                        _4_BY_1(operands, token, own, group, start, stop)
                    elif height == 2:
                        _2_BY_2(operands, token, own, group, start, stop)
                    else:
                        _1_BY_4(operands, token, own, group, start, stop)
            token += height


@numba.njit(nogil=True, cache=True, parallel=True)
def _sums_in_parts(
    rows: Array, codes: Array, scales: Array, zeros: Array, size: int, out: Array, blocks: int, parts: int
) -> None:
    for part in numba.prange(parts):
        at = np.int64(part)
        _sums(rows, codes, scales, zeros, size, out, at * blocks // parts, (at + 1) * blocks // parts)


def sums(rows: Array, codes: Array, scales: Array, zeros: Array, group_size: int) -> Array:
    """[tokens, inputs] -> [tokens, padded outputs], on as many threads as torch uses."""
    out = np.zeros((len(rows), len(codes) * PANEL), np.float32)
    blocks, threads = out.shape[1] // BLOCK, torch.get_num_threads()
    if min(blocks, threads) == 1:
        _sums(rows, codes, scales, zeros, group_size, out, 0, blocks)
        return out
    with _one_launch:
        before = numba.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        try:
            _sums_in_parts(rows, codes, scales, zeros, group_size, out, blocks, min(blocks, threads))
        finally:
            numba.set_num_threads(before)
            if torch.get_num_threads() != threads:  # Numba's pool, as it starts, sets OpenMP's count for both
                torch.set_num_threads(threads)
    return out
