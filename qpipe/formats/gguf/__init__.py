"""GGUF's block types."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qpipe.checkpoint.tensors import Array, Rows, decode_blocks
from qpipe.formats.base import Format, Quantized, Rounded, record_of
from qpipe.formats.gguf.types import BLOCK_TYPES, BlockType
from qpipe.support.files import Json

if TYPE_CHECKING:
    from torch import Tensor


def _array(tensor: Tensor | None) -> Array:
    return np.empty((0, 0), np.float32) if tensor is None else tensor.contiguous().numpy()


@dataclass(frozen=True)
class BlockFormat(Format):
    """`scales` has each block's FP16 numbers and `codes` the rest of its bytes."""

    name: str
    _rows_at_once = 64

    def __str__(self) -> str:
        return self.name

    @property
    def kind(self) -> BlockType:
        return BLOCK_TYPES[self.name]

    @property
    def bits(self) -> int:  # type: ignore[override]
        return self.kind.bits

    @property
    def largest(self) -> float:
        return 65504.0 * (1 if self.kind.has_offset else 2 ** (self.bits - 1) - 1)

    def group(self, inputs: int) -> int:
        return self.kind.group

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return shape[0] * shape[1] // self.kind.values * self.kind.size

    def record(self) -> Json:
        return record_of(self.bits, not self.kind.has_offset, self.kind.group, block=self.name)

    def inputs_of(self, weight: Quantized) -> int:
        return weight.scales.shape[1] // (1 + self.kind.has_offset) * self.kind.values

    def dequantize(self, weight: Quantized, rows: Array | slice) -> Array:
        return decode_blocks(self.kind.assemble(weight.codes[rows], weight.scales[rows]), self.name.upper())

    def round_to_nearest(
        self, weight: Rows, threads: int = 1, importance: Array | None = None, amax: Callable[[], float] | None = None
    ) -> Rounded:
        from qpipe.formats.chunked import round_in_chunks

        return round_in_chunks(self, weight, threads, importance, self._rows_at_once, self._round_rows)

    def _round_rows(self, importance: Array, floats: Array) -> tuple[Quantized, Array]:
        from qpipe.formats.gguf.packing import pack_blocks
        from qpipe.formats.gguf.search import round_rows, search_of

        own = search_of(self.kind, True)
        levels, fitted, errors = round_rows(floats, self.kind.group, importance, own.limits, own.tries, own.table)
        return pack_blocks(self.kind, levels, fitted), errors

    def shared(self, weights: Tensor, amax: float) -> Tensor:
        if not weights.is_cpu:
            from qpipe.formats.gguf.on_gpu import shared_on_gpu

            return shared_on_gpu(self.kind, weights)
        from qpipe.formats.gguf.search import search_of, super_scales

        scales = np.zeros((len(weights), weights.shape[1] // self.kind.group, 6), np.float32)
        super_scales(_array(weights), self.kind.group, search_of(self.kind, False).limits, scales)
        return weights.new_tensor(scales)

    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, shared: Tensor, search: bool) -> Tensor:
        if not weights.is_cpu:
            from qpipe.formats.gguf.on_gpu import fit_on_gpu

            return fit_on_gpu(self.kind, weights, feedback, importance, shared, search)
        from qpipe.formats.gguf.search import choose, search_of

        own, scales = search_of(self.kind, search), _array(shared).copy()
        choose(*map(_array, (weights, feedback, importance)), own.limits, own.tries, own.table, scales)
        return weights.new_tensor(scales)

    def round(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not weights.is_cpu:
            from qpipe.formats.gguf.on_gpu import round_on_gpu

            return round_on_gpu(self.kind, weights, feedback, importance, scales)
        from qpipe.formats.gguf.search import code, search_of

        own = search_of(self.kind, False)
        found = code(*map(_array, (weights, feedback, importance)), own.limits, own.table, _array(scales))
        codes, values, losses = map(weights.new_tensor, found)
        return codes, values, losses

    def pack(self, codes: Tensor, scales: Tensor) -> Quantized:
        if not codes.is_cpu:
            from qpipe.formats.gguf.on_gpu import pack_on_gpu

            return pack_on_gpu(self.kind, codes, scales)
        from qpipe.formats.gguf.packing import pack_blocks

        return pack_blocks(self.kind, _array(codes.byte()), _array(scales))
