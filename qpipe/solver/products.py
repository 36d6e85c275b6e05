"""The solver's matrix products. On a CPU the large ones are in `int16`, with about three digits."""

import threading

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qpipe.model import linear as exact
from qpipe.solver import int16
from qpipe.solver.int16_loops import RUN, has_instructions
from qpipe.solver.workers import chunks

_LEAST_DEPTH, _LEAST_PRODUCTS = 256, 2**23
_LEAST_USES = 80  # of a value, on average, to repay its packing
_PACKED_VALUES = 2**20  # at a time, so that they are still in the cache when they are multiplied
_packed_weights, _packing = WeakIdKeyDictionary(), threading.Lock()


def gains_by_integers(rows: int, depth: int, columns: int, packed: int) -> bool:
    """On a CPU, for [rows, depth] @ [depth, columns], with `packed` of those rows and columns still to be packed."""
    is_large = depth >= _LEAST_DEPTH and rows * depth * columns >= _LEAST_PRODUCTS
    return is_large and rows * columns >= _LEAST_USES * packed and has_instructions()


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right. NumPy's BLAS takes strided and transposed views as they are, and is as fast on AMD as on Intel."""
    if not left.is_cpu:
        return left @ right
    result = torch.empty(len(left), right.shape[1])
    with np.errstate(all="ignore"):  # callers check their results
        np.matmul(left.numpy(), right.numpy(), out=result.numpy())
    return result


def product(left: Tensor, right: Tensor) -> Tensor:
    """Not for a result that cancels against another."""
    (rows, depth), columns = left.shape, right.shape[1]
    if not (left.is_cpu and gains_by_integers(rows, depth, columns, rows + columns)):
        return exact_product(left, right)
    result = torch.empty(rows, columns)
    for part in chunks(depth, RUN * max(1, _PACKED_VALUES // (RUN * (rows + columns)))):
        int16.multiply(int16.pack(left[:, part]), int16.pack(right[part].T), result, add=part.start > 0)
    return result


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For the calibration tokens. Every lane passes the same `weight` object, which does not change."""
    tokens = inputs.shape[:-1].numel()
    if not (inputs.is_cpu and gains_by_integers(tokens, weight.shape[1], len(weight), tokens)):
        return exact.linear(inputs, weight, bias)
    with _packing:
        if (packed := _packed_weights.get(weight)) is None:
            packed = _packed_weights[weight] = int16.pack(weight.detach())
    result = torch.empty(*inputs.shape[:-1], len(weight))
    int16.multiply(int16.pack(inputs.detach().reshape(tokens, -1).float()), packed, result.view(tokens, -1))
    return result if bias is None else result.add_(bias)
