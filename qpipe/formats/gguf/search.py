"""Chooses each group's scale and offset among those that its type can store, by rounding the group with each of them.

A k-quant's integer scales are tried as they are, so nothing is rounded a second time. The same search serves plain
rounding, an importance matrix, and the solver's error compensation.
"""

from dataclasses import dataclass
from functools import cache

import numba
import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.formats.gguf.packing import LOWEST, OFFSET, SCALE, STEPS, D, M
from qpipe.formats.gguf.types import BlockType
from qpipe.formats.step import step

CANDIDATES = 32
# By bits, as multiples of the scale that just covers a group: the ends of the search, and what a block's D can reach.
_REACH = {
    2: (0.62, 1.02, 0.92),
    3: (0.72, 1.06, 1.0),
    4: (0.86, 1.06, 1.02),
    5: (0.94, 1.05, 1.03),
    6: (0.98, 1.08, 1.05),
}
_FINE = (1.0, 1.04, 1.0)
_GOLDEN = 0.6180339887


@dataclass(frozen=True)
class Search:
    limits: Array  # the lowest and highest level, the same for the integer scale, and the reach of D
    tries: Array  # [3, candidates]: a multiple of the scale; a shift, in steps; the level that the extreme weight takes
    table: Array


@cache
def search_of(kind: BlockType, searching: bool) -> Search:
    """Plain rounding's own choice comes first, and wins a tie."""
    candidates = 1 if not searching else 4 if kind.bits == 8 else 32
    (least, most, reach), numbers = _REACH.get(kind.bits, _FINE), np.arange(candidates)
    multiples = np.where(numbers, np.linspace(least, most, candidates), 1)
    shifts = 0.8 * ((numbers * _GOLDEN + 0.5) % 1 - 0.5)
    ends = np.where(numbers % 3 == 2, kind.highest, kind.lowest)
    limits = (kind.lowest, kind.highest, *(kind.scales or (0, 0)), reach)
    return Search(*(np.array(values, np.float32) for values in (limits, (multiples, shifts, ends), kind.table)))


@numba.njit(nogil=True, cache=True, inline="always")
def _half(value: np.float32) -> np.float32:
    """A near FP16 number that is finite and not zero."""
    size = min(abs(value), np.float32(65504))
    wide = size * np.float32(2**13 + 1)
    tiny = max(np.ceil(size * np.float32(2**24)), np.float32(1)) * np.float32(2.0**-24)
    return np.copysign(tiny if size < np.float32(2.0**-14) else wide - (wide - size), value)


@numba.njit(nogil=True, cache=True, inline="always")
def _missed(above: np.float32, span: np.float32) -> np.float32:
    miss = above - min(max(np.rint(above), np.float32(0)), span)
    return miss * miss


@numba.njit(nogil=True, cache=True, fastmath={"nnan", "ninf", "nsz"})
def _ends(values: Array) -> tuple[np.float32, np.float32]:
    low = high = values[0]
    for value in values:
        low, high = min(low, value), max(high, value)
    return low, high


@numba.njit(nogil=True, cache=True, error_model="numpy")
def super_scales(weights: Array, group: int, limits: Array, fitted: Array) -> None:
    """Fills in a k-quant's D and M, for every group of `fitted`."""
    lowest, highest, least, most, reach = limits
    for row in range(len(weights) if most else 0):
        for first in range(0, weights.shape[1], 256):
            widest, deepest = np.float32(0), np.float32(0)
            for start in range(first, first + 256, group):
                low, high = _ends(weights[row, start : start + group])
                own = (low if -low >= high else high) / lowest if lowest else (high - min(low, 0)) / highest
                widest, deepest = own if abs(own) > abs(widest) else widest, max(deepest, -low)
            groups = slice(first // group, (first + 256) // group)
            fitted[row, groups, D] = _half(np.float32(widest * reach / (least or most)))
            fitted[row, groups, M] = _half(np.float32(deepest * reach / most))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _candidates(weights: Array, limits: Array, tries: Array, fitted: Array, found: Array) -> None:
    """`found` is [4, rows, candidates]."""
    lowest, highest, least, most, _ = limits
    multiples, shifts, ends, one, half = tries[0], tries[1], tries[2], np.float32(1), np.float32(0.5)
    for row in range(len(weights)):
        low, high = _ends(weights[row])
        low = min(low, np.float32(0)) if most and not lowest else low
        extreme, unit, depth = low if -low >= high else high, fitted[row, D], fitted[row, M]
        scales, lows, steps, offsets = found[SCALE, row], found[LOWEST, row], found[STEPS, row], found[OFFSET, row]
        for k in range(len(multiples)):
            scales[k] = (extreme / ends[k] if lowest else (high - low) / highest) * multiples[k]
        if most:
            for k in range(len(multiples)):
                whole = min(max(np.rint(scales[k] / unit), least), most)
                steps[k] = whole if whole else one
                scales[k] = steps[k] * unit
        else:
            for k in range(len(multiples)):
                scales[k] = steps[k] = _half(scales[k])
        for k in range(len(multiples)):
            offsets[k], lows[k] = (high + low) * half + (shifts[k] - highest * half) * scales[k], lowest
        if most and not lowest:
            for k in range(len(multiples)):
                offsets[k] = min(max(np.rint(-offsets[k] / depth), np.float32(0)), most)
                lows[k] = -offsets[k] * depth / scales[k]
        elif not lowest:
            for k in range(len(multiples)):
                offsets[k] = _half(offsets[k])
                lows[k] = offsets[k] / scales[k]
        else:
            offsets[:] = 0


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", "nnan", "ninf", "nsz"})
def _plain_losses(weights: Array, importance: Array, scales: Array, lowest: Array, steps: int, losses: Array) -> None:
    """`step` for even levels and no feedback. Columns are then independent, so a row's sums stay in registers."""
    inverse, low = np.empty(CANDIDATES, np.float32), np.empty(CANDIDATES, np.float32)
    loss, span = np.empty(CANDIDATES, np.float32), np.float32(steps)
    for row in range(len(weights)):
        for k in range(CANDIDATES):
            inverse[k], low[k], loss[k] = np.float32(1) / scales[row, k], lowest[row, k], 0
        for column in range(0, weights.shape[1], 4):
            a, b, c, d = (
                weights[row, column],
                weights[row, column + 1],
                weights[row, column + 2],
                weights[row, column + 3],
            )
            p, q, r, s = importance[column], importance[column + 1], importance[column + 2], importance[column + 3]
            for k in range(CANDIDATES):
                first = p * _missed(a * inverse[k] - low[k], span) + q * _missed(b * inverse[k] - low[k], span)
                second = r * _missed(c * inverse[k] - low[k], span) + s * _missed(d * inverse[k] - low[k], span)
                loss[k] += first + second
        for k in range(CANDIDATES):
            losses[row, k] = loss[k] * scales[row, k] * scales[row, k]


@numba.njit(nogil=True, cache=True, error_model="numpy")
def choose(
    weights: Array, feedback: Array, importance: Array, limits: Array, tries: Array, table: Array, fitted: Array
) -> None:
    """For one group of each row. `fitted` is [rows, parameters], and has D and M already."""
    found, span = np.empty((4, len(weights), tries.shape[1]), np.float32), int(limits[1] - limits[0])
    losses = np.zeros(found.shape[1:], np.float32)
    _candidates(weights, limits, tries, fitted, found)
    if tries.shape[1] == CANDIDATES and not (feedback.size or table.size):
        _plain_losses(weights, importance, found[SCALE], found[LOWEST], span, losses)
    elif tries.shape[1] > 1:
        step(weights, feedback, importance, found[SCALE], found[LOWEST], span, table, losses, losses[:0])
    for row in range(len(weights)):
        best, least = 0, losses[row, 0]
        for k in range(1, losses.shape[1]):
            best, least = (k, losses[row, k]) if losses[row, k] < least else (best, least)
        for parameter in range(4):
            fitted[row, parameter] = found[parameter, row, best]


@numba.njit(nogil=True, cache=True, error_model="numpy")
def code(
    weights: Array, feedback: Array, importance: Array, limits: Array, table: Array, fitted: Array
) -> tuple[Array, Array, Array]:
    """One group's codes, the values that they stand for, and each row's loss."""
    scales, lows = fitted[:, SCALE : SCALE + 1].copy(), fitted[:, LOWEST : LOWEST + 1].copy()
    levels, losses, span = np.empty_like(weights), np.empty_like(scales), limits[1] - limits[0]
    step(weights, feedback, importance, scales, lows, int(span), table, losses, levels)
    codes = np.zeros_like(weights)
    for row in range(len(weights)):
        own, low = levels[row], lows[row, 0]
        for level in table[1:]:
            for column in range(len(own)):
                codes[row, column] += own[column] >= level
        for column in range(0 if table.size else len(own)):
            codes[row, column] = min(max(np.rint(own[column] - low), np.float32(0)), span)
        for column in range(len(own)):
            own[column] *= scales[row, 0]
    return codes, levels, losses


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "nnan", "ninf", "nsz"})
def _nearest(row: Array, fitted: Array, span: np.float32, table: Array, codes: Array) -> float:
    """Fills in a row's codes, and returns its squared error."""
    scales, lows, group = np.empty_like(row), np.empty_like(row), np.uint64(len(row) // len(fitted))
    for number in range(len(fitted)):
        scale, low, start = fitted[number, SCALE], fitted[number, LOWEST], np.uint64(number) * group
        for column in range(group):
            scales[start + column], lows[start + column] = scale, low
    above, levels = row / scales, np.empty_like(row)
    for column in range(len(row)):
        whole = np.float32(0) if table.size else min(max(np.rint(above[column] - lows[column]), np.float32(0)), span)
        codes[column], levels[column] = np.int32(whole), lows[column] + whole
    for entry in range(1, table.size):
        upper, middle = table[entry], (table[entry - 1] + table[entry]) * np.float32(0.5)
        for column in range(len(row)):
            codes[column] += above[column] > middle
            levels[column] = upper if above[column] > middle else levels[column]
    error = 0.0
    for column in range(len(row)):
        miss = np.float64(row[column] - levels[column] * scales[column])
        error += miss * miss
    return error


@numba.njit(nogil=True, cache=True, error_model="numpy")
def round_rows(
    weights: Array, group: int, importance: Array, limits: Array, tries: Array, table: Array
) -> tuple[Array, Array, Array]:
    """With no feedback: the codes, every group's parameters, and each row's squared error."""
    rows, inputs = weights.shape
    codes, fitted = np.empty((rows, inputs), np.uint8), np.zeros((rows, inputs // group, 6), np.float32)
    errors, nothing = np.zeros(rows), np.empty((0, 0), np.float32)
    own, chosen, span = np.empty((rows, group), np.float32), np.empty((rows, 6), np.float32), limits[1] - limits[0]
    super_scales(weights, group, limits, fitted)
    for number in range(inputs // group):
        start = np.uint64(number * group)
        for row in range(rows):
            for column in range(np.uint64(group)):
                own[row, column] = weights[row, start + column]
            chosen[row, D], chosen[row, M] = fitted[row, number, D], fitted[row, number, M]
        choose(own, nothing, importance[number * group : (number + 1) * group], limits, tries, table, chosen)
        for row in range(rows):
            for parameter in range(4):
                fitted[row, number, parameter] = chosen[row, parameter]
    for row in range(rows):
        errors[row] = _nearest(weights[row], fitted[row], span, table, codes[row])
    return codes, fitted, errors
