"""Rows -> FP4 with no error compensation. Each group tries its scales, and keeps the one with the least error."""

import numba
import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.formats.base import Quantized
from qpipe.formats.fp4 import Fp4Format
from qpipe.formats.minifloat import nearest


def round_rows(fmt: Fp4Format, unit: float, importance: Array, weights: Array) -> tuple[Quantized, Array]:
    ladder, (rows, inputs) = fmt.ladder, weights.shape
    codes, scales = np.empty((rows, inputs // 2), np.uint8), np.empty((rows, inputs // fmt.group_size), np.uint8)
    limits = (23 - ladder.mantissa_bits, (127 - ladder.bias) << ladder.mantissa_bits, ladder.least, ladder.most)
    costs = np.ascontiguousarray(importance.reshape(-1, fmt.group_size).T)
    errors = _round(weights, np.float32(1 / unit), costs, limits, np.array(ladder.tries, np.int32), codes, scales)
    units = np.full((rows, 1), unit, np.float32) if fmt.has_global_scale else None
    return Quantized(fmt, codes, scales, units), errors * unit**2


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"nnan", "ninf", "nsz", "contract"})
def _losses(
    columns: Array, costs: Array, stored: Array, shift: int, offset: int, inverses: Array, losses: Array
) -> None:
    """A row's groups lie side by side, so that one instruction takes several."""
    for group in range(len(stored)):
        inverses[group] = np.float32(1) / np.int32((stored[group] + offset) << shift).view(np.float32)
    losses[:] = 0
    for column in range(len(columns)):
        own, cost = columns[column], costs[column]
        for group in range(len(stored)):
            ratio = abs(own[group]) * inverses[group]
            miss = ratio - nearest(ratio, 1, 0, 6.0)[0]
            losses[group] += cost[group] * miss * miss


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"nnan", "ninf", "nsz", "contract"})
def _round(
    weights: Array, factor: np.float32, costs: Array, limits: tuple[int, ...], tries: Array, codes: Array, scales: Array
) -> Array:
    (width, groups), (shift, offset, least, most) = costs.shape, limits
    columns, nibbles = np.empty((width, groups), np.float32), np.empty((width, groups), np.uint8)
    amax, inverses, losses, lowest = costs[0].copy(), costs[0].copy(), costs[0].copy(), costs[0].copy()
    covering, stored, best = np.empty(groups, np.int32), np.empty(groups, np.int32), np.empty(groups, np.int32)
    errors = np.zeros(len(weights))
    for row in range(len(weights)):
        amax[:] = 0
        for group in range(groups):
            for column in range(width):
                columns[column, group] = weights[row, np.uint64(group * width + column)] * factor
        for column in range(width):
            for group in range(groups):
                amax[group] = max(amax[group], abs(columns[column, group]))
        for group in range(groups):
            covering[group] = ((np.float32(amax[group] / np.float32(6)).view(np.int32) - 1) >> shift) + 1 - offset
        for number in range(len(tries)):
            for group in range(groups):
                stored[group] = min(max(covering[group] + tries[number], least), most)
            _losses(columns, costs, stored, shift, offset, inverses, losses)
            for group in range(groups):
                loss = np.sqrt(losses[group]) / inverses[group]
                if number == 0 or loss < lowest[group]:
                    lowest[group], best[group] = loss, stored[group]
        for group in range(groups):
            scales[row, group], losses[group] = best[group], 0
            inverses[group] = np.float32(1) / np.int32((best[group] + offset) << shift).view(np.float32)
        for column in range(width):
            for group in range(groups):
                ratio = columns[column, group] * inverses[group]
                size, code = nearest(ratio, 1, 0, 6.0)
                nibbles[column, group] = code + 8 if ratio < 0 and code else code
                losses[group] += (abs(ratio) - size) * (abs(ratio) - size)
        for group in range(groups):
            errors[row] += losses[group] / np.float64(inverses[group]) ** 2
            for pair in range(width // 2):
                codes[row, group * (width // 2) + pair] = nibbles[2 * pair, group] | nibbles[2 * pair + 1, group] << 4
    return errors
