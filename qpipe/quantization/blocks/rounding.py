"""A matrix -> a block type, with no feedback. Rows are independent, so the result does not depend on the threads."""

import math

import numpy as np

from qpipe.checkpoint.scan import largest_magnitude
from qpipe.checkpoint.tensors import Array, Rows, to_float32
from qpipe.quantization.blocks.packing import pack_blocks
from qpipe.quantization.blocks.search import CANDIDATES, round_rows, search_of
from qpipe.quantization.blocks.types import BLOCK_TYPES
from qpipe.quantization.grid import Grid, Quantized
from qpipe.quantization.rounding import Rounded, pool

_ROWS = 64


def round_to_blocks(weight: Rows, grid: Grid, threads: int, importance: Array | None = None) -> Rounded:
    """`importance` weighs each column's squared error."""
    (outputs, inputs), kind = weight.shape, BLOCK_TYPES[grid.block]
    search, blocks, halves = (
        search_of(kind, CANDIDATES if kind.bits < 8 else 4),
        inputs // kind.values,
        1 + kind.has_offset,
    )
    codes, scales = (
        np.empty((outputs, blocks * (kind.size - 2 * halves)), np.uint8),
        np.empty((outputs, blocks * halves), np.float16),
    )
    costs, sums = (
        np.ones(inputs, np.float32) if importance is None else importance.astype(np.float32),
        np.zeros((outputs, 2)),
    )

    def chunk(start: int) -> float:
        rows = slice(start, start + _ROWS)
        floats = to_float32(weight[rows])
        if math.isfinite(peak := largest_magnitude(floats)):
            levels, fitted, sums[rows] = round_rows(
                floats, kind.group, costs, search.limits, search.tries, search.table
            )
            packed = pack_blocks(kind, levels, fitted)
            codes[rows], scales[rows] = packed.codes, packed.scales if peak <= grid.largest else np.inf
        return peak

    peaks = list(pool(threads).map(chunk, range(0, outputs, _ROWS)))
    return Rounded(Quantized(grid, codes, scales, None), sums[:, 0], sums[:, 1], all(map(math.isfinite, peaks)))
