"""Rounding to E4M3 on a CPU, plainly or with error compensation."""

import math

import numba
import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array, Rows, to_float32
from qpipe.formats.base import Quantized, Rounded, pool
from qpipe.formats.fp8 import FP8, FP8_LARGEST

_ROWS = 256


def to_fp8(values: Tensor) -> Tensor:
    """Saturating: torch's own cast gives NaN past the range."""
    return values.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn)


def round_to_fp8(weight: Rows, scale: float, threads: int) -> Rounded:
    codes, sums = np.empty(weight.shape, np.uint8), np.empty((2, weight.shape[0]))

    def chunk(start: int) -> None:
        rows = slice(start, start + _ROWS)
        floats = to_float32(weight[rows])
        levels = to_fp8(torch.from_numpy(floats / np.float32(scale)))
        codes[rows] = levels.view(torch.uint8).numpy()
        for total, values in zip(sums, (floats - levels.float().numpy() * np.float32(scale), floats), strict=True):
            total[rows] = np.square(values, dtype=np.float64).sum(1)

    list(pool(threads).map(chunk, range(0, len(codes), _ROWS)))
    is_finite = math.isfinite(scale) and bool(np.isfinite(sums[1]).all())
    return Rounded(
        Quantized(FP8, codes, np.full((len(codes), 1), scale, np.float32), None), sums[0], sums[1], is_finite
    )


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _compensated(weights: Array, feedback: Array, scale: np.float32, levels: Array, misses: Array) -> None:
    carried = np.empty(weights.shape[1], np.float32)
    for row in range(len(weights)):
        carried[:] = 0
        for column in range(weights.shape[1] - 1, -1, -1):
            wanted = weights[row, column] + carried[column]
            level = min(max(wanted / scale, -FP8_LARGEST), FP8_LARGEST)
            step = math.ldexp(1.0, max(math.frexp(level)[1], -5) - 4)
            levels[row, column] = np.rint(level / step) * step
            stored = levels[row, column] * scale
            misses[row, column], error = wanted - stored, weights[row, column] - stored
            for earlier in range(column):
                carried[earlier] += error * feedback[column, earlier]


def levels_of(weights: Tensor, feedback: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Each weight's level, and what that misses by."""
    if feedback is None:
        levels = to_fp8(weights / scale).float()
        return levels, weights - levels * scale
    levels, misses = torch.empty(weights.shape), torch.empty(weights.shape)
    given = (tensor.contiguous().numpy() for tensor in (weights, feedback))
    _compensated(*given, np.float32(scale), levels.numpy(), misses.numpy())
    return levels, misses


def fp8_bytes(levels: Tensor) -> Array:
    return to_fp8(levels).view(torch.uint8).cpu().numpy()
