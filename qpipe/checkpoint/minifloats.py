"""The value of each code in the float types of 8 bits and fewer, which NumPy does not have."""

import numpy as np

from qpipe.checkpoint.tensors import Array


def _values(exponent_bits: int, mantissa_bits: int) -> Array:
    exponents, mantissas = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    sizes = ((exponents > 0) + mantissas / 2**mantissa_bits) * 2.0 ** (np.maximum(exponents, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_BYTES = np.arange(256)
E2M1 = _values(2, 1)
E2M1_PAIRS = np.stack([np.tile(E2M1, 16), E2M1.repeat(16)], 1)  # a byte's, the low nibble first
E4M3 = np.where(_BYTES & 127 == 127, np.float32("nan"), _values(4, 3))
E5M2 = (_BYTES << 8).astype(np.uint16).view(np.float16).astype(np.float32)
E8M0 = np.append(2.0 ** (_BYTES[:-1] - 127), np.nan).astype(np.float32)
