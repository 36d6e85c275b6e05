"""Rounding to the nearest level and packing, in one compiled pass over the stored tensor.

Rows are independent and each is summed in one order, so the result does not depend on the thread count.
"""

import math

import numba
import numpy as np

from qpipe.checkpoint.scan import largest_magnitude
from qpipe.checkpoint.tensors import Array, Rows
from qpipe.formats.base import Quantized, Rounded, pool
from qpipe.formats.integer import IntegerFormat

_CHUNK_WEIGHTS = 2**21
_BF16, _F16, _F32 = range(3)
_KINDS = {np.dtype(np.uint16): _BF16, np.dtype(np.float16): _F16, np.dtype(np.float32): _F32}
_SMALLEST_SCALE = 2.0**-24  # FP16's


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _widen(halves: Array, kind: int, row: Array) -> None:
    bits = row.view(np.uint32)
    if kind == _BF16:
        for i in range(row.size):
            bits[i] = np.uint32(halves[i]) << np.uint32(16)
    elif kind == _F16:
        for i in range(row.size):  # the same digits under float32's exponent bias, subnormals included
            half = np.uint32(halves[i])
            bits[i] = (half & np.uint32(0x8000)) << np.uint32(16) | (half & np.uint32(0x7FFF)) << np.uint32(13)
        for i in range(row.size):
            row[i] *= np.float32(2.0**112)
    else:
        target = row.view(np.uint16)
        for i in range(halves.size):
            target[i] = halves[i]


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _group_ranges(row: Array, lows: Array, highs: Array) -> None:
    """Each group's range, zero included. Integer comparisons vectorise where float ones do not."""
    size = row.size // lows.size
    signed, unsigned = row.view(np.int32), row.view(np.uint32)
    low_bits, high_bits = lows.view(np.uint32), highs.view(np.int32)
    for group in range(lows.size):
        start = np.uint64(group * size)
        low, high = np.uint32(0x80000000), np.int32(0)
        for i in range(np.uint64(size)):
            low, high = max(low, unsigned[start + i]), max(high, signed[start + i])
        low_bits[group], high_bits[group] = low, high


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _fit_scales(lows: Array, highs: Array, bits: int, symmetric: bool, scales: Array, zeros: Array) -> None:
    """Scales are made exact in FP16 first, so the codes are chosen for the scale that is stored."""
    top, half = np.float32(2**bits - 1), np.float32(2 ** (bits - 1))
    for group in range(scales.size):
        low, high = lows[group], highs[group]
        # Symmetric: the extreme weight takes the lowest code, the one with no positive twin. The scale has a sign.
        scales[group] = (-low if -low >= high else -high) / half if symmetric else (high - low) / top
    pattern = scales.view(np.uint32)
    for group in range(scales.size):
        if abs(scales[group]) < np.float32(2.0**-14):  # FP16 has few digits here: round away from zero
            steps = max(np.ceil(abs(scales[group]) / np.float32(_SMALLEST_SCALE)), np.float32(1))
            scales[group] = np.float32(-_SMALLEST_SCALE if scales[group] < 0 else _SMALLEST_SCALE) * steps
        else:
            pattern[group] = (pattern[group] + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
        zeros[group] = 0 if symmetric else min(np.rint(-lows[group] / scales[group]), top)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _encode(row: Array, scales: Array, zeros: Array, lowest: int, highest: int, codes: Array, misses: Array) -> None:
    size = row.size // scales.size
    for group in range(scales.size):
        start, scale, zero = np.uint64(group * size), scales[group], np.float32(zeros[group])
        floor, ceiling = np.float32(lowest) - zero, np.float32(highest) - zero
        for i in range(np.uint64(size)):
            level = min(max(np.rint(row[start + i] / scale), floor), ceiling)
            codes[start + i] = np.int32(level + zero)
            misses[start + i] = row[start + i] - level * scale


@numba.njit(nogil=True, cache=True, fastmath={"reassoc"})
def _sum_of_squares(values: Array) -> float:
    total = 0.0
    for i in range(values.size):
        total += np.float64(values[i]) * np.float64(values[i])
    return total


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _round_rows(
    halves: Array, kind: int, bits: int, symmetric: bool, packed: Array, scales: Array, zeros: Array, sums: Array
) -> None:
    """Codes take `bits`; they are stored in nibbles if that is 4 or less, else in bytes."""
    inputs, groups = packed.shape[1] * (2 if bits <= 4 else 1), scales.shape[1]
    row, misses, codes = np.empty(inputs, np.float32), np.empty(inputs, np.float32), np.empty(inputs, np.int32)
    lows, highs = np.empty(groups, np.float32), np.empty(groups, np.float32)
    lowest = -(2 ** (bits - 1)) if symmetric else 0
    for index in range(len(halves)):
        _widen(halves[index], kind, row)
        _group_ranges(row, lows, highs)
        _fit_scales(lows, highs, bits, symmetric, scales[index], zeros[index])
        _encode(row, scales[index], zeros[index], lowest, lowest + 2**bits - 1, codes, misses)
        out = packed[index]
        if bits > 4:
            for i in range(inputs):
                out[i] = codes[i] & 255
        else:
            for i in range(inputs // 2):
                out[i] = (codes[2 * i] & 15) | (codes[2 * i + 1] & 15) << 4
        sums[index, 0], sums[index, 1] = _sum_of_squares(misses), _sum_of_squares(row)


def round_to_integers(weight: Rows, fmt: IntegerFormat, threads: int = 1, spare_bit: bool = False) -> Rounded:
    """`spare_bit` halves 8-bit codes' range."""
    outputs, inputs = weight.shape
    packed = np.empty((outputs, inputs * fmt.held_bits // 8), np.uint8)
    scales = np.empty((outputs, fmt.groups(inputs)), np.float16)
    zeros, sums = np.empty(scales.shape, np.uint8), np.empty((outputs, 2))
    step, kind = max(1, _CHUNK_WEIGHTS // inputs), _KINDS[weight.dtype]

    def chunk(start: int) -> bool:
        rows = slice(start, start + step)
        stored = np.require(weight[rows], requirements=("C", "A"))
        halves, wide = stored.view(np.uint16), np.empty(scales[rows].shape, np.float32)
        halves.flags.writeable = False  # one compiled version serves every caller
        _round_rows(halves, kind, fmt.bits - spare_bit, fmt.symmetric, packed[rows], wide, zeros[rows], sums[rows])
        with np.errstate(over="ignore", invalid="ignore"):  # the store refuses an infinite scale, by name
            scales[rows] = wide
        # No finite weight overflows the sum of squares, but an FP16 infinity is widened to a number.
        return math.isfinite(largest_magnitude(stored) if kind == _F16 else sums[rows, 1].sum())

    finite = list(pool(threads).map(chunk, range(0, outputs, step)))
    result = Quantized(fmt, packed, scales, None if fmt.symmetric else zeros)
    return Rounded(result, sums[:, 0], sums[:, 1], all(finite))
