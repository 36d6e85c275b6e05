"""Scale search on a CPU: each group tries several scales, and keeps the one that ends with the least loss.

Every candidate is taken through the whole group with its error feedback, so the choice sees the real rounding errors.
"""

from functools import cache

import numba
import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.formats.integer import IntegerFormat
from qpipe.formats.step import step as compiled_step

_SMALLEST_SCALE, _SMALLEST_NORMAL, _LARGEST_SCALE = map(np.float32, (2**-24, 2**-14, 65504))  # FP16's
_HALF = np.float32(0.5)
_MULTIPLES = {2: (0.45, 1.02), 3: (0.68, 1.06), 4: (0.84, 1.08), 8: (1.004, 1.02)}  # against plain rounding's scale
_NOTHING, _EVEN = np.empty((0, 0), np.float32), np.empty(0, np.float32)


def step(
    weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor, lowest: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Each candidate's loss, and the levels if there is one candidate. See `qpipe.kernels.solver_step`."""
    shape = weights.shape if scales.shape[1] == 1 else (0, 0)
    losses, levels = np.empty(scales.shape, np.float32), np.empty(shape, np.float32)
    given = *_arrays(weights, feedback, importance), *(np.ascontiguousarray(own.numpy()) for own in (scales, lowest))
    compiled_step(*given, steps, _EVEN, losses, levels)
    return torch.from_numpy(losses), torch.from_numpy(levels)


def _arrays(weights: Tensor, feedback: Tensor | None, importance: Tensor) -> tuple[Array, Array, Array]:
    shares = _NOTHING if feedback is None else feedback.contiguous().numpy()
    return weights.contiguous().numpy(), shares, importance.contiguous().numpy()


@cache
def multiples_of(bits: int, count: int, device: torch.device) -> Tensor:
    """Plain rounding's own scale comes first, and wins a tie."""
    return torch.tensor([1, *np.linspace(*_MULTIPLES[bits], count - 1)], dtype=torch.float32, device=device)


def best_scales(fmt: IntegerFormat, weights: Tensor, feedback: Tensor | None, importance: Tensor, count: int) -> Tensor:
    multiples = multiples_of(fmt.bits, count, weights.device).numpy()
    return torch.from_numpy(_best(*_arrays(weights, feedback, importance), multiples, fmt.bits, fmt.symmetric))


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"nnan", "nsz"})
def _best(weights: Array, feedback: Array, importance: Array, multiples: Array, bits: int, symmetric: bool) -> Array:
    rows, steps, half = len(weights), 2**bits - 1, np.float32(2 ** (bits - 1))
    scales, lowest = np.empty((rows, len(multiples)), np.float32), np.full((rows, len(multiples)), -half)
    raw, span = scales.view(np.uint32), np.float32(steps)
    for row in range(rows):
        low = high = np.float32(0)
        for column in range(weights.shape[1]):
            low, high = min(low, weights[row, column]), max(high, weights[row, column])
        plain = (-low if -low >= high else -high) / half if symmetric else (high - low) / span
        for at in range(len(multiples)):
            size = min(max(abs(plain * multiples[at]), _SMALLEST_SCALE), _LARGEST_SCALE)
            scales[row, at] = np.rint(size / _SMALLEST_SCALE) * _SMALLEST_SCALE if size < _SMALLEST_NORMAL else size
            raw[row, at] = (raw[row, at] + 0xFFF + (raw[row, at] >> 13 & 1)) & ~0x1FFF  # to FP16's digits, ties to even
            scales[row, at] *= -1 if plain * multiples[at] < 0 else 1
            if not symmetric:  # the levels are centred on the weights' range
                lowest[row, at] = min(max(np.rint((high + low) / scales[row, at] * _HALF - span * _HALF), -span), 0)
    losses, chosen = np.zeros_like(scales), np.empty((rows, 2), np.float32)
    if len(multiples) > 1:
        compiled_step(weights, feedback, importance, scales, lowest, steps, weights[:0, 0].copy(), losses, losses[:0])
    for row in range(rows):
        best = losses[row].argmin()
        chosen[row, 0], chosen[row, 1] = scales[row, best], lowest[row, best]
    return chosen
