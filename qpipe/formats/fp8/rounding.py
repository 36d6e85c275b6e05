"""Rounding to E4M3 on a CPU, plainly or with error compensation."""

import numba
import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array, narrowed
from qpipe.formats.base import Quantized
from qpipe.formats.fp8 import FP8_LARGEST, SMALLEST_SCALE, TILE, Fp8Format
from qpipe.formats.minifloat import nearest

_MULTIPLES = (2 ** (np.arange(8) / 8)).astype(np.float32)  # the levels repeat with each doubling of the scale


def to_fp8(values: Tensor) -> Tensor:
    """Saturating: torch's own cast gives NaN past the range."""
    return values.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn)


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "nnan", "ninf", "nsz"})
def _loss(values: Array, costs: Array, scale: np.float32) -> float:
    inverse, loss = np.float32(1) / scale, np.float32(0)
    for at in range(len(values)):
        ratio = abs(values[at]) * inverse
        miss = ratio - nearest(ratio, 3, -6, FP8_LARGEST)[0]
        loss += costs[at] * miss * miss
    return loss * np.float64(scale) ** 2


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _encode(values: Array, scale: np.float32, codes: Array) -> None:
    for at in range(len(values)):
        sign = np.float32(values[at]).view(np.int32) >> 24 & 128
        codes[at] = nearest(values[at] / scale, 3, -6, FP8_LARGEST)[1] | sign


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _round(weights: Array, importance: Array, candidates: Array, codes: Array, scales: Array) -> Array:
    """`candidates` are [rows, groups, count]."""
    width, errors = weights.shape[1] // scales.shape[1], np.zeros(len(weights))
    alike = np.ones(width, np.float32)
    for row in range(len(weights)):
        for group in range(scales.shape[1]):
            start, best, least = group * width, candidates[row, group, 0], np.inf
            own, costs = weights[row, start : start + width], importance[start : start + width]
            for number in range(candidates.shape[2] if candidates.shape[2] > 1 else 0):
                loss = _loss(own, costs, candidates[row, group, number])
                if loss < least:
                    best, least = candidates[row, group, number], loss
            _encode(own, best, codes[row, start : start + width])
            scales[row, group] = best
            errors[row] += _loss(own, alike, best)
    return errors


def round_rows(fmt: Fp8Format, scale: float, importance: Array, weights: Array) -> tuple[Quantized, Array]:
    """`scale` is the tensor's, if it has one. The rows are no more than a tile's."""
    rows, candidates = len(weights), np.array(scale, np.float32)
    if fmt.scope == "row":
        covering = np.maximum(np.abs(weights).max(1) / np.float32(FP8_LARGEST), SMALLEST_SCALE)
        candidates = narrowed(covering[:, None, None] * _MULTIPLES, "bfloat16")
    elif fmt.scope == "block":
        covering = np.maximum(np.abs(weights).max(0).reshape(-1, TILE).max(1) / FP8_LARGEST, SMALLEST_SCALE)
        candidates = np.exp2(np.ceil(np.log2(covering)))[:, None]
    groups = weights.shape[1] // fmt.group(weights.shape[1])
    codes, scales = np.empty(weights.shape, np.uint8), np.empty((rows, groups), np.float32)
    errors = _round(weights, importance, candidates * np.ones((rows, groups, 1), np.float32), codes, scales)
    return Quantized(fmt, codes, scales, None), errors


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _compensated(weights: Array, feedback: Array, scales: Array, levels: Array, misses: Array) -> None:
    carried = np.empty(weights.shape[1], np.float32)
    for row in range(len(weights)):
        carried[:], scale = 0, scales[row, 0]
        for column in range(weights.shape[1] - 1, -1, -1):
            wanted = weights[row, column] + carried[column]
            levels[row, column] = np.copysign(nearest(wanted / scale, 3, -6, FP8_LARGEST)[0], wanted)
            stored = levels[row, column] * scale
            misses[row, column], error = wanted - stored, weights[row, column] - stored
            for earlier in range(column):
                carried[earlier] += error * feedback[column, earlier]


def levels_of(weights: Tensor, feedback: Tensor | None, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Each weight's level, and what that misses by."""
    if feedback is None:
        levels = to_fp8(weights / scales).float()
        return levels, weights - levels * scales
    levels, misses = torch.empty(weights.shape), torch.empty(weights.shape)
    _compensated(*(own.contiguous().numpy() for own in (weights, feedback, scales)), levels.numpy(), misses.numpy())
    return levels, misses


def fp8_bytes(levels: Tensor) -> Array:
    return to_fp8(levels).view(torch.uint8).cpu().numpy()
