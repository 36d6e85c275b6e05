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
_CACHED_INPUTS = 2**15  # activations that pass by all the weights together: they stay in the L2 cache
_OPERANDS = ("rows", "totals", "codes", "scales", "zeros", "out")
_FLOATS = ir.VectorType(ir.FloatType(), PANEL)
_one_launch = threading.Lock()  # some of Numba's thread pools end the process if two threads use them at once


class _Vectors:
    """Writes LLVM's instructions for vectors of one panel. An array is named by its place in `_OPERANDS`."""

    def __init__(self, context: Any, builder: Any, kinds: Any, operands: Any) -> None:
        self._context, self._builder = context, builder
        found = zip(_OPERANDS, kinds, cgutils.unpack_tuple(builder, operands), strict=True)
        self._arrays = {name: (kind, context.make_array(kind)(context, builder, own)) for name, kind, own in found}

    def at(self, name: str, *place: Any, lanes: int = PANEL) -> Any:
        kind, array = self._arrays[name]
        pointer = cgutils.get_item_pointer(self._context, self._builder, kind, array, place)
        return self._builder.bitcast(
            pointer, ir.VectorType(self._context.get_data_type(kind.dtype), lanes).as_pointer()
        )

    def load(self, name: str, *place: Any) -> Any:
        own = self._builder.load(self.at(name, *place), align=1)
        return own if own.type == _FLOATS else self._builder.sitofp(own, _FLOATS)

    def repeated(self, name: str, *place: Any) -> Any:
        own = self._builder.load(self.at(name, *place, lanes=1), align=1)
        return self._builder.shuffle_vector(own, own, ir.VectorType(ir.IntType(32), PANEL)(None))

    def add_product(self, slot: Any, first: Any, second: Any) -> None:
        product = self._builder.fmul(first, second, flags=["contract"])
        self._builder.store(self._builder.fadd(self._builder.load(slot), product, flags=["contract"]), slot)


def _tile(tokens: int, panels: int) -> Any:
    """Adds one group's part to a tile of `out`; the first group's fills it.

    Numba's own loops do not keep a tile's sums in registers.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        operands, token, panel, group, start, stop = values
        vectors, index = _Vectors(context, builder, signature.args[0], operands), token.type
        rows = [builder.add(token, index(number)) for number in range(tokens)]
        strips = [builder.add(panel, index(number)) for number in range(panels)]
        outputs = [builder.mul(own, index(PANEL)) for own in strips]
        slots = [(row, at, cgutils.alloca_once_value(builder, _FLOATS(None))) for row in rows for at in range(panels)]
        with cgutils.for_range_slice(builder, start, stop, index(1)) as (column, _):
            codes = [vectors.load("codes", own, column, index(0)) for own in strips]
            for row, at, slot in slots:
                vectors.add_product(slot, vectors.repeated("rows", row, column), codes[at])
        for row, at, slot in slots:
            total = builder.fneg(vectors.repeated("totals", row, group))
            vectors.add_product(slot, total, vectors.load("zeros", group, outputs[at]))
            builder.store(builder.fmul(builder.load(slot), vectors.load("scales", group, outputs[at])), slot)
        with builder.if_then(builder.icmp_signed(">", group, index(0))):
            for row, at, slot in slots:
                builder.store(builder.fadd(builder.load(slot), vectors.load("out", row, outputs[at])), slot)
        for row, at, slot in slots:
            builder.store(builder.load(slot), vectors.at("out", row, outputs[at]), align=1)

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


@numba.njit(nogil=True, cache=True, inline="always")
def _block(operands: Any, token: int, end: int, panel: int, size: int) -> None:
    inputs = operands[0].shape[1]
    while token < end:
        left = end - token
        height = 6 if left >= 6 and left != 8 else 4 if left >= 4 else min(left, 2)
        for own in range(panel, panel + 4, max(1, 4 // height)):
            for group in range(len(operands[3])):
                start, stop = group * size, min((group + 1) * size, inputs)
                if height == 6:
                    _6_BY_1(operands, token, own, group, start, stop)
                elif height == 4:
                    _4_BY_1(operands, token, own, group, start, stop)
                elif height == 2:
                    _2_BY_2(operands, token, own, group, start, stop)
                else:
                    _1_BY_4(operands, token, own, group, start, stop)
        token += height


@numba.njit(nogil=True, cache=True)
def _sums(rows: Array, codes: Array, scales: Array, zeros: Array, size: int, out: Array, first: int, last: int) -> None:
    (tokens, inputs), groups = rows.shape, len(scales)
    operands = (rows, _totals(rows, size, groups), codes, scales, zeros, out)
    step = 6 * max(_CACHED_INPUTS // inputs // 6, 2)
    for token in range(0, tokens, step):
        for block in range(first, last):
            _block(operands, token, min(token + step, tokens), 4 * block, size)


@numba.njit(nogil=True, cache=True, parallel=True)
def _sums_in_parts(
    rows: Array, codes: Array, scales: Array, zeros: Array, size: int, out: Array, blocks: int, parts: int
) -> None:
    for part in numba.prange(parts):
        at = np.int64(part)
        _sums(rows, codes, scales, zeros, size, out, at * blocks // parts, (at + 1) * blocks // parts)


def sums(rows: Array, codes: Array, scales: Array, zeros: Array, group_size: int) -> Array:
    """[tokens, inputs] -> [tokens, padded outputs], on as many threads as torch uses."""
    out = np.empty((len(rows), len(codes) * PANEL), np.float32)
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
