"""Rounds a matrix without data, some rows at a time. Rows are independent, so threads change nothing."""

import math
from collections.abc import Callable
from dataclasses import replace

import numba
import numpy as np

from qpipe.checkpoint.scan import largest_magnitude
from qpipe.checkpoint.tensors import Array, Rows, to_float32
from qpipe.formats.base import Format, Quantized, Rounded, pool

# The columns' importance and finite float32 rows -> those rows, and each one's squared error.
Rounder = Callable[[Array, Array], tuple[Quantized, Array]]


@numba.njit(nogil=True, cache=True, fastmath={"reassoc"})
def _energy(floats: Array) -> Array:
    sums = np.zeros(len(floats))
    for row in range(len(floats)):
        total = 0.0
        for column in range(floats.shape[1]):
            total += np.float64(floats[row, column]) ** 2
        sums[row] = total
    return sums


def amax_in(weight: Rows) -> float:
    return max(largest_magnitude(np.array(weight[at : at + 256])) for at in range(0, weight.shape[0], 256))


def round_in_chunks(
    fmt: Format, weight: Rows, threads: int, importance: Array | None, rows: int, rounder: Rounder
) -> Rounded:
    """A weight past the format's reach shows as an infinite scale."""
    costs = np.ones(weight.shape[1], np.float32) if importance is None else importance.astype(np.float32)

    def chunk(start: int) -> Rounded:
        floats = to_float32(weight[start : start + rows])
        amax = largest_magnitude(floats)
        floats = floats if amax <= fmt.largest else np.zeros_like(floats)
        own, errors = rounder(costs, floats)
        own = own if amax <= fmt.largest else replace(own, scales=np.full(own.scales.shape, np.inf))
        return Rounded(own, errors, _energy(floats), math.isfinite(amax))

    parts = list(pool(threads).map(chunk, range(0, weight.shape[0], rows)))
    errors, energy = (
        np.concatenate([own.row_errors for own in parts]),
        np.concatenate([own.row_energy for own in parts]),
    )
    return Rounded(joined([own.weight for own in parts]), errors, energy, all(own.is_finite for own in parts))


def joined(parts: list[Quantized], rows: Array | slice = slice(None)) -> Quantized:
    codes, scales = np.concatenate([own.codes for own in parts]), np.concatenate([own.scales for own in parts])
    zeros = None if parts[0].zeros is None else np.concatenate([own.zeros for own in parts])[rows]
    return Quantized(parts[0].format, codes[rows], scales[rows], zeros)
