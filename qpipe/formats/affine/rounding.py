"""Rows -> MLX's grid with no error compensation. Each group tries some of `searching`'s scales."""

import numba
import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.words import pack_words
from qpipe.formats.affine import AffineFormat, tries_of
from qpipe.formats.base import Quantized
from qpipe.formats.minifloat import nearest

_TYPES = {"bfloat16": (7, -100), "float16": (10, -14), "float32": (23, -100)}  # mantissa bits, and the least exponent


def round_rows(fmt: AffineFormat, importance: Array, weights: Array) -> tuple[Quantized, Array]:
    costs = np.ascontiguousarray(importance.reshape(-1, fmt.group_size).T)
    tries = np.array(tries_of(fmt.bits, 4 if fmt.bits == 8 else 8), np.float32)
    limits = np.float32(2**fmt.bits - 1), np.float32(fmt.smallest_scale)
    codes, scales, biases, errors = _round(weights, costs, tries, *limits, *_TYPES[fmt.dtype])
    return Quantized(fmt, pack_words(codes, fmt.bits), scales, biases), errors


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"nnan", "ninf", "nsz", "contract"})
def _losses(columns: Array, costs: Array, scales: Array, biases: Array, steps: np.float32, codes: Array) -> Array:
    """In squared steps. A row's groups lie side by side, so that one instruction takes several."""
    inverses, losses = np.float32(1) / scales, np.zeros_like(scales)
    for column in range(len(columns)):
        own, cost, found = columns[column], costs[column], codes[column]
        for group in range(len(scales)):
            ratio = (own[group] - biases[group]) * inverses[group]
            found[group] = code = min(max(np.rint(ratio), np.float32(0)), steps)
            losses[group] += cost[group] * (ratio - code) * (ratio - code)
    return losses


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"nnan", "ninf", "nsz", "contract"})
def _round(
    weights: Array, costs: Array, tries: Array, steps: np.float32, smallest: np.float32, digits: int, exponent: int
) -> tuple[Array, Array, Array, Array]:
    rows, (width, groups) = len(weights), costs.shape
    codes, errors, alike = np.empty(weights.shape, np.uint8), np.zeros(rows), np.ones_like(costs)
    scales, biases = np.empty((rows, groups), np.float32), np.empty((rows, groups), np.float32)
    columns, found = np.empty_like(costs), np.empty_like(costs)
    scale, bias, lowest = np.empty_like(scales[0]), np.empty_like(scales[0]), np.empty_like(scales[0])
    for row in range(rows):
        for group in range(groups):
            for column in range(width):
                columns[column, group] = weights[row, np.uint64(group * width + column)]
        low, high = columns[0].copy(), columns[0].copy()
        for column in range(width):
            for group in range(groups):
                low[group], high[group] = (
                    min(low[group], columns[column, group]),
                    max(high[group], columns[column, group]),
                )
        for number in range(tries.shape[1]):
            for group in range(groups):
                span = max(high[group] - low[group], abs(high[group]) / np.float32(64))
                scale[group] = nearest(max(span * (tries[0, number] / steps), smallest), digits, exponent, 2.0**127)[0]
                wanted = (high[group] + low[group]) * np.float32(0.5) + tries[1, number] * scale[group]
                bias[group] = np.copysign(nearest(wanted, digits, exponent, 2.0**127)[0], wanted)
            losses = np.sqrt(_losses(columns, costs, scale, bias, steps, found)) * scale
            for group in range(groups):
                if number == 0 or losses[group] < lowest[group]:
                    lowest[group], scales[row, group], biases[row, group] = losses[group], scale[group], bias[group]
        losses = _losses(columns, alike, scales[row], biases[row], steps, found)
        for group in range(groups):
            errors[row] += losses[group] * np.float64(scales[row, group]) ** 2
            for column in range(width):
                codes[row, np.uint64(group * width + column)] = np.int32(found[column, group])
    return codes, scales, biases, errors
