"""Float32 activations times 8-bit weights on a CPU, in loops that Numba compiles: w = scale * (code - zero).

torch's own 8-bit kernel takes neither groups nor zero points, and is vectorised for bfloat16 only.
"""

import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

from qpipe.checkpoint.tensors import Array

_BLOCK = 64  # outputs that one thread takes at a time, so the sums do not depend on the number of threads
_one_launch = threading.Lock()  # some of Numba's thread pools end the process if two threads use them at once


@numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _sums(rows: Array, codes: Array, scales: Array, zeros: Array, size: int, out: Array, first: int, last: int) -> None:
    """Four outputs share each load of an input. They lie far apart: a CPU prefetches long runs of memory best."""
    (tokens, inputs), groups, nothing = rows.shape, scales.shape[1], np.float32(0)
    totals = np.empty((tokens, groups), np.float32)
    for token in range(tokens):
        for group in range(groups):
            total = nothing
            for at in range(np.uint64(group * size), np.uint64(min((group + 1) * size, inputs))):
                total += rows[token, at]
            totals[token, group] = total
    for start in range(first * _BLOCK, min(last * _BLOCK, len(codes)), _BLOCK):
        end = min(start + _BLOCK, len(codes)) - 1
        step = (end - start) // 4 + 1
        for a in range(start, start + step):
            b, c, d = min(a + step, end), min(a + 2 * step, end), min(a + 3 * step, end)
            for token in range(tokens):
                out_a = out_b = out_c = out_d = nothing
                for group in range(groups):
                    sum_a = sum_b = sum_c = sum_d = nothing
                    # An index without a sign cannot count from the end, which lets the loop be vectorised.
                    for at in range(np.uint64(group * size), np.uint64(min((group + 1) * size, inputs))):
                        value = rows[token, at]
                        sum_a += value * np.float32(codes[a, at])
                        sum_b += value * np.float32(codes[b, at])
                        sum_c += value * np.float32(codes[c, at])
                        sum_d += value * np.float32(codes[d, at])
                    total = totals[token, group]
                    out_a += scales[a, group] * (sum_a - total * np.float32(zeros[a, group]))
                    out_b += scales[b, group] * (sum_b - total * np.float32(zeros[b, group]))
                    out_c += scales[c, group] * (sum_c - total * np.float32(zeros[c, group]))
                    out_d += scales[d, group] * (sum_d - total * np.float32(zeros[d, group]))
                out[token, a], out[token, b], out[token, c], out[token, d] = out_a, out_b, out_c, out_d


@numba.njit(nogil=True, cache=True)
def _widen(codes: Array, scales: Array, zeros: Array, size: int, out: Array, first: int, last: int) -> None:
    for row in range(first * _BLOCK, min(last * _BLOCK, len(codes))):
        for group in range(scales.shape[1]):
            scale, zero = scales[row, group], np.float32(zeros[row, group])
            for at in range(np.uint64(group * size), np.uint64(min((group + 1) * size, codes.shape[1]))):
                out[row, at] = (np.float32(codes[row, at]) - zero) * scale


@numba.njit(nogil=True, cache=True, parallel=True)
def _sums_in_parts(
    rows: Array, codes: Array, scales: Array, zeros: Array, size: int, out: Array, blocks: int, parts: int
) -> None:
    for part in numba.prange(parts):
        at = np.int64(part)
        _sums(rows, codes, scales, zeros, size, out, at * blocks // parts, (at + 1) * blocks // parts)


@numba.njit(nogil=True, cache=True, parallel=True)
def _widen_in_parts(codes: Array, scales: Array, zeros: Array, size: int, out: Array, blocks: int, parts: int) -> None:
    for part in numba.prange(parts):
        at = np.int64(part)
        _widen(codes, scales, zeros, size, out, at * blocks // parts, (at + 1) * blocks // parts)


def _run(whole: Callable[..., None], in_parts: Callable[..., None], outputs: int, *arguments: Any) -> None:
    """On as many threads as torch uses."""
    blocks, threads = -(-outputs // _BLOCK), torch.get_num_threads()
    if min(blocks, threads) == 1:
        return whole(*arguments, 0, blocks)
    with _one_launch:
        before = numba.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        try:
            in_parts(*arguments, blocks, min(blocks, threads))
        finally:
            numba.set_num_threads(before)
            if torch.get_num_threads() != threads:  # Numba's pool, as it starts, sets OpenMP's count for both
                torch.set_num_threads(threads)


def sums(rows: Array, codes: Array, scales: Array, zeros: Array, group_size: int) -> Array:
    """[tokens, inputs] -> [tokens, outputs], straight from the codes: for a few tokens."""
    out = np.empty((len(rows), len(codes)), np.float32)
    _run(_sums, _sums_in_parts, len(codes), rows, codes, scales, zeros, group_size, out)
    return out


def widen(codes: Array, scales: Array, zeros: Array, group_size: int, out: Array) -> None:
    _run(_widen, _widen_in_parts, len(codes), codes, scales, zeros, group_size, out)
