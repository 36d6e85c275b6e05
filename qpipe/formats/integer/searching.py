"""Scale search on a CPU: each group tries several scales, and keeps the one that ends with the least loss.

Every candidate is taken through the whole group with its error feedback, so the choice sees the real rounding errors.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from qpipe.formats.integer import IntegerFormat
from qpipe.formats.step import step as compiled_step

_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-24, 65504.0  # FP16's
_MULTIPLES = {2: (0.45, 1.02), 3: (0.68, 1.06), 4: (0.84, 1.08), 8: (1.004, 1.02)}  # against plain rounding's scale
_NOTHING, _EVEN = np.empty((0, 0), np.float32), np.empty(0, np.float32)


def step(
    weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor, lowest: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Each candidate's loss, and the levels if there is one candidate. See `qpipe.kernels.solver_step`."""
    losses, levels = torch.empty(scales.shape), torch.empty(weights.shape if scales.shape[1] == 1 else (0, 0))
    shares = _NOTHING if feedback is None else feedback.contiguous().numpy()
    inputs = (tensor.contiguous().numpy() for tensor in (importance, scales, lowest))
    compiled_step(weights.contiguous().numpy(), shares, *inputs, steps, _EVEN, losses.numpy(), levels.numpy())
    return losses, levels


@cache
def multiples_of(bits: int, count: int, device: torch.device) -> Tensor:
    """Plain rounding's own scale comes first, and wins a tie."""
    return torch.tensor([1, *np.linspace(*_MULTIPLES[bits], count - 1)], dtype=torch.float32, device=device)


def best_scales(fmt: IntegerFormat, weights: Tensor, feedback: Tensor | None, importance: Tensor, count: int) -> Tensor:
    low, high = weights.amin(1, keepdim=True).clamp(max=0), weights.amax(1, keepdim=True).clamp(min=0)
    steps, half = 2**fmt.bits - 1, 2 ** (fmt.bits - 1)
    plain = -torch.where(-low >= high, low, high) / half if fmt.symmetric else (high - low) / steps
    scales = plain * multiples_of(fmt.bits, count, weights.device)
    scales = scales.abs().clamp(_SMALLEST_SCALE, _LARGEST_SCALE).half().float().copysign(scales)
    if fmt.symmetric:
        lowest = torch.full_like(scales, -half)
    else:  # the levels are centred on the weights' range
        lowest = ((high + low) / (2 * scales) - steps / 2).round().clamp(-steps, 0)
    if count > 1:
        best = step(weights, feedback, importance, scales, lowest, steps)[0].argmin(1, keepdim=True)
        scales, lowest = scales.gather(1, best), lowest.gather(1, best)
    return torch.cat([scales, lowest], 1)
