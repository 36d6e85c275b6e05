"""An affine group tries several scales, each with its own shift, as its float type holds them."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.formats.affine import AffineFormat
from qpipe.formats.base import Quantized
from qpipe.formats.candidates import Levels, constant

# By bits, as multiples of the scale that just covers a group.
_REACH = {2: (0.5, 0.95), 3: (0.72, 1.0), 4: (0.86, 1.02), 5: (0.94, 1.03), 6: (0.98, 1.03), 8: (1.0, 1.02)}
_GOLDEN, _WITHOUT_DATA = 0.6180339887, 8


@cache
def _tries(bits: int, count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The multiples, and the lowest level in steps from the group's middle. Plain rounding's come first."""
    shifts = 0.8 * ((np.arange(count) * _GOLDEN + 0.5) % 1 - 0.5)
    return (1, *np.linspace(*_REACH[bits], count - 1)), tuple(shifts - (2**bits - 1) / 2)


def best_scales(fmt: AffineFormat, weights: Tensor, feedback: Tensor | None, importance: Tensor, count: int) -> Tensor:
    multiples, shifts = (constant(own, weights.device) for own in _tries(fmt.bits, count))
    low, high = weights.amin(1, keepdim=True), weights.amax(1, keepdim=True)
    kind, steps = getattr(torch, fmt.dtype), 2**fmt.bits - 1
    span = torch.maximum(high - low, high.abs() / 64)  # a constant group's steps make up for its bias's rounding
    scales = (span * (multiples / steps)).clamp(min=2.0**-24 if kind == torch.float16 else 2.0**-100).to(kind).float()
    biases = ((high + low) / 2 + shifts * scales).to(kind).float()
    return Levels(steps).best(weights, feedback, importance, torch.stack([scales, biases / scales, biases], 2))


def round_rows(fmt: AffineFormat, importance: Array | None, floats: Array) -> tuple[Quantized, Array]:
    """Where all columns count alike, every group is searched in one call."""
    weights, size = torch.from_numpy(floats), fmt.group_size
    pieces = [(weights.view(-1, size), torch.ones(size))]
    if importance is not None:
        pieces = list(zip(weights.split(size, 1), torch.tensor(importance).float().split(size), strict=True))
    codes, scales, errors = [], [], []
    for own, costs in pieces:
        scales.append(best_scales(fmt, own, None, costs, 4 if fmt.bits == 8 else _WITHOUT_DATA))
        found, _, losses = fmt.round(own, None, torch.ones(size), scales[-1])
        codes.append(found)
        errors.append(losses)
    rows = len(floats)
    packed = fmt.pack(torch.cat(codes, 1).view(rows, -1), torch.cat(scales, 1).view(rows, -1, 3))
    return packed, torch.cat(errors, 1).view(rows, -1).numpy().sum(1, dtype=np.float64)
