"""The solver's inner loop on a CPU, compiled. `qpipe.kernels.solver_step` is the same on a GPU, and defines it."""

import numba
import numpy as np

from qpipe.checkpoint.tensors import Array

_LANES = 64  # pairs of a row and a candidate that are coded side by side, in vector registers


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", "nnan", "ninf", "nsz"})
def step(
    weights: Array,
    feedback: Array,
    importance: Array,
    scales: Array,
    lowest: Array,
    steps: int,
    table: Array,
    losses: Array,
    levels: Array,
) -> None:
    """An empty `feedback` stands for none, and an empty `levels` is not filled.

    `lowest` may be a fraction, and a `table` may give the levels.
    """
    (rows, width), candidates = weights.shape, scales.shape[1]
    all_scales, all_lowest, all_losses = scales.reshape(-1), lowest.reshape(-1), losses.reshape(-1)
    errors = np.zeros((width + 3 if feedback.size else 1, _LANES), np.float32)  # three rows of padding stay zero
    scale, inverse, low = np.ones(_LANES, np.float32), np.ones(_LANES, np.float32), np.zeros(_LANES, np.float32)
    loss, level, own = np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32)
    carried, shares = np.zeros(_LANES, np.float32), np.zeros((width if feedback.size else 1, width + 3), np.float32)
    if feedback.size:
        shares[:, :width] = feedback.T
    span, rows_a_pass = np.float32(steps), _LANES // candidates
    for first in range(0, rows, rows_a_pass):
        count = min(rows_a_pass, rows - first)
        for lane in range(count * candidates):
            scale[lane], low[lane] = all_scales[first * candidates + lane], all_lowest[first * candidates + lane]
            inverse[lane], loss[lane] = np.float32(1) / scale[lane], 0
        for column in range(width - 1, -1, -1):
            for row in range(count):
                value, start = weights[first + row, column], np.uint64(row * candidates)
                for lane in range(np.uint64(candidates)):
                    own[start + lane] = value
            for lane in range(_LANES):
                carried[lane] = 0
            at = np.uint64(column if feedback.size else 0)
            if feedback.size:
                for later in range(np.uint64(column + 1), np.uint64(width), np.uint64(4)):
                    second, third, fourth = later + np.uint64(1), later + np.uint64(2), later + np.uint64(3)
                    a, b, c, d = shares[at, later], shares[at, second], shares[at, third], shares[at, fourth]
                    for lane in range(_LANES):
                        carried[lane] = (
                            carried[lane]
                            + a * errors[later, lane]
                            + b * errors[second, lane]
                            + c * errors[third, lane]
                            + d * errors[fourth, lane]
                        )
            cost = importance[column]
            for lane in range(_LANES):
                above = (own[lane] + carried[lane]) * inverse[lane] - low[lane]
                level[lane] = low[lane] + (
                    np.float32(0) if table.size else min(max(np.rint(above), np.float32(0)), span)
                )
            for entry in range(1, table.size):
                upper, middle = table[entry], (table[entry - 1] + table[entry]) * np.float32(0.5)
                for lane in range(_LANES):
                    level[lane] = upper if (own[lane] + carried[lane]) * inverse[lane] > middle else level[lane]
            for lane in range(_LANES):
                wanted = own[lane] + carried[lane]
                stored = level[lane] * scale[lane]
                loss[lane] += cost * (wanted - stored) * (wanted - stored)
                errors[at, lane] = own[lane] - stored
            if levels.size:
                for row in range(count):
                    levels[first + row, column] = level[row]
        for lane in range(count * candidates):
            all_losses[first * candidates + lane] = loss[lane]
