"""The largest magnitude in a tensor, at memory speed. It shows a NaN or an infinity too."""

import numba
import numpy as np

from qpipe.checkpoint.tensors import Array, to_float32


@numba.njit(nogil=True, cache=True)
def _highest(bits: Array, mask: Array) -> None:
    # Without the sign, float bit patterns order as their magnitudes do, with infinity and NaN on top.
    keep, best = mask[0], mask[1]
    for i in range(bits.size):
        best = max(best, bits.dtype.type(bits[i] & keep))
    mask[1] = best


def largest_magnitude(array: Array) -> float:
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    bits.flags.writeable = False  # one compiled version serves every caller
    state = np.array([np.iinfo(bits.dtype).max >> 1, 0], bits.dtype)
    _highest(bits, state)
    with np.errstate(invalid="ignore"):
        return float(to_float32(state[1:].view(array.dtype))[0])
