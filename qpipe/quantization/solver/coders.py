"""The coder for each kind of grid, and that for GGUF's block types."""

import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.quantization.blocks import search
from qpipe.quantization.blocks.packing import pack_blocks
from qpipe.quantization.blocks.types import BLOCK_TYPES
from qpipe.quantization.fp8 import Fp8Coder
from qpipe.quantization.grid import Grid, Quantized
from qpipe.quantization.solver.coding import Coder
from qpipe.quantization.solver.uniform import UniformCoder


def coder_of(grid: Grid, searching: bool = False, scale: float = 1.0) -> Coder:
    """`scale` is that of an FP8 matrix."""
    if grid.fp8:
        return Fp8Coder(scale)
    candidates = 1 if not searching else 4 if grid.bits == 8 else search.CANDIDATES if grid.block else 16
    return BlockCoder(grid, candidates) if grid.block else UniformCoder(grid, candidates)


def _array(tensor: Tensor | None) -> Array:
    return np.empty((0, 0), np.float32) if tensor is None else tensor.contiguous().cpu().numpy()


class BlockCoder:
    """Follows `Coder`. Its loops run on the CPU whatever the device."""

    def __init__(self, grid: Grid, candidates: int) -> None:
        self._kind = BLOCK_TYPES[grid.block]
        self._search = search.search_of(self._kind, candidates)

    def group(self, inputs: int) -> int:
        return self._kind.group

    def frame(self, weights: Tensor) -> Tensor:
        fitted = torch.zeros(len(weights), weights.shape[1] // self._kind.group, 6)
        search.frame(_array(weights), self._kind.group, self._search.limits, fitted.numpy())
        return fitted.to(weights.device)

    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, frame: Tensor) -> Tensor:
        own, fitted = self._search, _array(frame).copy()
        search.choose(*map(_array, (weights, feedback, importance)), own.limits, own.tries, own.table, fitted)
        return torch.from_numpy(fitted).to(weights.device)

    def code(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, fitted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        own = self._search
        found = search.code(*map(_array, (weights, feedback, importance)), own.limits, own.table, _array(fitted))
        codes, values, losses = (torch.from_numpy(array).to(weights.device) for array in found)
        return codes, values, losses

    def pack(self, codes: Tensor, fitted: Tensor) -> Quantized:
        return pack_blocks(self._kind, _array(codes.to(torch.uint8)), _array(fitted))
