"""For the solver, an affine group tries several scales, each with its own shift, as its float type holds them."""

import torch
from torch import Tensor

from qpipe.formats.affine import AffineFormat, tries_of
from qpipe.formats.candidates import Levels, constant


def best_scales(fmt: AffineFormat, weights: Tensor, feedback: Tensor | None, importance: Tensor, count: int) -> Tensor:
    multiples, shifts = (constant(own, weights.device) for own in tries_of(fmt.bits, count))
    low, high = weights.amin(1, keepdim=True), weights.amax(1, keepdim=True)
    kind, steps = getattr(torch, fmt.dtype), 2**fmt.bits - 1
    span = torch.maximum(high - low, high.abs() / 64)  # a constant group's steps make up for its bias's rounding
    scales = (span * (multiples / steps)).clamp(min=fmt.smallest_scale).to(kind).float()
    biases = ((high + low) / 2 + shifts * scales).to(kind).float()
    return Levels(steps).best(weights, feedback, importance, torch.stack([scales, biases / scales, biases], 2))
