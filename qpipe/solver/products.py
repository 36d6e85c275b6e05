"""The solver's matrix products."""

import numpy as np
import torch
from torch import Tensor

from qpipe.model import linear as exact


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right. NumPy's BLAS takes strided and transposed views as they are, and is as fast on AMD as on Intel."""
    if not left.is_cpu:
        return left @ right
    result = torch.empty(len(left), right.shape[1])
    with np.errstate(all="ignore"):  # callers check their results
        np.matmul(left.numpy(), right.numpy(), out=result.numpy())
    return result


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For the calibration tokens. Every lane passes the same `weight` object, which does not change."""
    return exact.linear(inputs, weight, bias)
