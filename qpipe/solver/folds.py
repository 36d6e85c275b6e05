"""Divides a module's output channels by scales, in the form in which the module is stored."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array, narrowed, to_type
from qpipe.formats import AffineFormat, Quantized

# Of a group's scale after the division. FP16 keeps 2^-11 while the scale is a normal number, and BF16 2^-8.
_TOLERANCE = {"float16": 2.0**-9, "bfloat16": 2.0**-8, "float32": 2.0**-9}


def storable_in_norm(weight: Array, offset: int, dtype: str, scales: Tensor) -> Tensor:
    """The nearest scales that leave the weight exact in that type, so that the norm takes no more bytes than before."""
    factors = weight + np.float32(offset)
    stored = narrowed(factors / scales.numpy() - offset, dtype) + offset
    usable = np.isfinite(stored) & (np.abs(stored) >= 2.0**-14)
    return torch.from_numpy(np.where(usable, factors / np.where(usable, stored, 1), np.float32(1)))


def divide_vector(values: Array, scales: Array, offset: int, dtype: str = "float16") -> Array:
    """In FP16 if that holds the result to float32's own precision. Any other type is the runtime's, and is kept to."""
    exact = (values + np.float32(offset)) / scales
    if dtype != "float16":
        return narrowed(exact - offset, dtype)
    halves = to_type(exact - offset, dtype)
    return halves if np.allclose(halves.astype(np.float32) + offset, exact, rtol=1e-6, atol=0) else exact - offset


def storable_in_rows(stored: Array, dtype: str, scales: Tensor) -> Tensor:
    """Rows whose scales would overflow or lose their digits keep the scale 1."""
    exact = stored.astype(np.float32) / scales.numpy()[:, None]
    fits = (np.abs(narrowed(exact, dtype) - exact) <= _TOLERANCE[dtype] * np.abs(exact)).all(1)
    return torch.where(torch.from_numpy(fits), scales, 1.0)


def divide_rows(weight: Quantized, scales: Array) -> Quantized:
    def divided(stored: Array) -> Array:
        return narrowed(stored.astype(np.float32) / scales[:, None], weight.format.float_type).astype(stored.dtype)

    has_biases = isinstance(weight.format, AffineFormat) and weight.zeros is not None
    return replace(
        weight, scales=divided(weight.scales), zeros=divided(np.asarray(weight.zeros)) if has_biases else weight.zeros
    )
