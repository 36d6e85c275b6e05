"""Codes for a uniform grid: each group tries several scales, and keeps the one that ends with the least loss.

Every candidate is taken through the whole group with its error feedback, so the choice sees the real rounding errors.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from qpipe.quantization.grid import Grid, Quantized
from qpipe.quantization.solver import loops
from qpipe.quantization.solver.conditions import LARGEST_HALF

_SMALLEST_SCALE = 2.0**-24  # FP16's
_MULTIPLES = {2: (0.45, 1.02), 3: (0.68, 1.06), 4: (0.84, 1.08), 8: (1.004, 1.02)}  # against plain rounding's scale
_NOTHING, _EVEN = np.empty((0, 0), np.float32), np.empty(0, np.float32)


def step(
    weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor, lowest: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Each candidate's loss, and the levels if there is one candidate. See `qpipe.kernels.solver_step`."""
    if not weights.is_cpu:
        from qpipe.kernels.solver_step import solver_step

        return solver_step(weights, feedback, importance, scales, lowest, steps)
    losses, levels = torch.empty(scales.shape), torch.empty(weights.shape if scales.shape[1] == 1 else (0, 0))
    shares = _NOTHING if feedback is None else feedback.contiguous().numpy()
    inputs = (tensor.contiguous().numpy() for tensor in (importance, scales, lowest))
    loops.step(weights.contiguous().numpy(), shares, *inputs, steps, _EVEN, losses.numpy(), levels.numpy())
    return losses, levels


@cache
def _multiples(grid: Grid, count: int, device: torch.device) -> Tensor:
    """Plain rounding's own scale comes first, and wins a tie."""
    return torch.tensor([1, *np.linspace(*_MULTIPLES[grid.bits], count - 1)], dtype=torch.float32, device=device)


class UniformCoder:
    """Follows `Coder`."""

    def __init__(self, grid: Grid, candidates: int) -> None:
        self._grid, self._candidates, self._steps = grid, candidates, 2**grid.bits - 1

    def group(self, inputs: int) -> int:
        return inputs // self._grid.groups(inputs)

    def frame(self, weights: Tensor) -> Tensor:
        return weights.new_empty(len(weights), self._grid.groups(weights.shape[1]), 0)

    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, frame: Tensor) -> Tensor:
        """[rows, 2]: the scale and the lowest level."""
        low, high = weights.amin(1, keepdim=True).clamp(max=0), weights.amax(1, keepdim=True).clamp(min=0)
        half = (self._steps + 1) // 2
        plain = -torch.where(-low >= high, low, high) / half if self._grid.symmetric else (high - low) / self._steps
        scales = plain * _multiples(self._grid, self._candidates, weights.device)
        scales = scales.abs().clamp(_SMALLEST_SCALE, LARGEST_HALF).half().float().copysign(scales)
        if self._grid.symmetric:
            lowest = torch.full_like(scales, -half)
        else:  # the levels are centred on the weights' range
            lowest = ((high + low) / (2 * scales) - self._steps / 2).round().clamp(-self._steps, 0)
        if self._candidates > 1:
            best = step(weights, feedback, importance, scales, lowest, self._steps)[0].argmin(1, keepdim=True)
            scales, lowest = scales.gather(1, best), lowest.gather(1, best)
        return torch.cat([scales, lowest], 1)

    def code(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, fitted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        scales, lowest = fitted[:, :1], fitted[:, 1:]
        losses, levels = step(weights, feedback, importance, scales, lowest, self._steps)
        return levels if self._grid.symmetric else levels - lowest, levels * scales, losses

    def pack(self, codes: Tensor, fitted: Tensor) -> Quantized:
        packed = codes.to(torch.int16).to(torch.uint8)
        if self._grid.held_bits == 4:
            packed = (packed[:, 0::2] & 15) | (packed[:, 1::2] << 4)
        zeros = None if self._grid.symmetric else (-fitted[..., 1]).to(torch.uint8).cpu().numpy()
        return Quantized(self._grid, packed.cpu().numpy(), fitted[..., 0].half().cpu().numpy(), zeros)
