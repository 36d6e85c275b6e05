"""Divides a module's output channels by scales, in the form in which the module is stored."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.quantization.grid import Quantized

_TOLERANCE = 2.0**-9  # of a group's scale after the division; FP16 keeps 2^-11 while the scale is a normal number


def _half(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(np.float16)


def storable_in_norm(gains: Array, scales: Tensor) -> Tensor:
    """The nearest scales that leave the gains exact in FP16, so that the norm takes no more bytes than before."""
    stored = _half(gains / scales.numpy()).astype(np.float32)
    usable = np.isfinite(stored) & (np.abs(stored) >= 2.0**-14)
    return torch.from_numpy(np.where(usable, gains / np.where(usable, stored, 1), np.float32(1)))


def narrowed(values: Array) -> Array:
    """In FP16 if that holds them to float32's own precision."""
    halves = _half(values)
    return halves if np.allclose(halves.astype(np.float32), values, rtol=1e-6, atol=0) else values


def storable_in_rows(stored: Array, scales: Tensor) -> Tensor:
    """Rows whose FP16 scales would overflow or lose their digits keep the scale 1."""
    exact = stored.astype(np.float32) / scales.numpy()[:, None]
    fits = (np.abs(_half(exact) - exact) <= _TOLERANCE * np.abs(exact)).all(1)
    return torch.where(torch.from_numpy(fits), scales, 1.0)


def divide_rows(weight: Quantized, scales: Array) -> Quantized:
    return replace(weight, scales=_half(weight.scales.astype(np.float32) / scales[:, None]))
