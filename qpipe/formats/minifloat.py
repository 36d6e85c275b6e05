"""Rounds to floats of a few bits, in a form that the compiler turns into vector instructions."""

import numba
import numpy as np


@numba.njit(nogil=True, cache=True, inline="always")
def nearest(ratio: np.float32, mantissa_bits: int, least_exponent: int, largest: float) -> tuple[np.float32, np.int32]:
    """The nearest magnitude, with ties to even, and its code. 2 ** `least_exponent` is the smallest normal number."""
    size, least = min(abs(ratio), np.float32(largest)), np.int32(127 + least_exponent)
    exponent = max(np.int32(np.float32(size).view(np.int32) >> 23), least)
    steps = np.rint(size * np.int32((254 + mantissa_bits - exponent) << 23).view(np.float32))
    unit = np.int32((exponent - mantissa_bits) << 23).view(np.float32)
    return steps * unit, np.int32(np.int32(steps) + np.int32((exponent - least) << mantissa_bits))
