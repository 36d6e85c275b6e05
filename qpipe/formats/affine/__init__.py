"""MLX's grid: weight = scale * code + bias, with both numbers in the model's own float type for each group."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from qpipe.checkpoint.tensors import Array, Rows
from qpipe.checkpoint.words import pack_words, unpack_words
from qpipe.formats.base import Format, Quantized, Rounded, record_of
from qpipe.support.files import Json

if TYPE_CHECKING:
    from torch import Tensor

# By bits, as multiples of the scale that just covers a group.
_REACH = {2: (0.5, 0.95), 3: (0.72, 1.0), 4: (0.86, 1.02), 5: (0.94, 1.03), 6: (0.98, 1.03), 8: (1.0, 1.02)}
_GOLDEN = 0.6180339887


@cache
def tries_of(bits: int, count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The multiples, and the lowest level in steps from the group's middle. Plain rounding's come first."""
    shifts = 0.8 * ((np.arange(count) * _GOLDEN + 0.5) % 1 - 0.5)
    return (1, *np.linspace(*_REACH[bits], count - 1)), tuple(shifts - (2**bits - 1) / 2)


@dataclass(frozen=True)
class AffineFormat(Format):
    """Codes are a row's words, lowest bits first. Scales, and the biases in `zeros`, are held as float32."""

    bits: int
    group_size: int
    dtype: str

    def __str__(self) -> str:
        return f"int{self.bits} affine g{self.group_size}"

    @property
    def float_type(self) -> str:  # type: ignore[override]
        return self.dtype

    @property
    def divides_rows(self) -> bool:  # type: ignore[override]
        """A BF16 bias that is rounded again would move by a large part of a fine step."""
        return self.bits <= 5 or self.dtype != "bfloat16"

    @property
    def largest(self) -> float:
        return 32000.0 if self.dtype == "float16" else 2.0**120

    @property
    def smallest_scale(self) -> float:
        return 2.0**-24 if self.dtype == "float16" else 2.0**-100

    def group(self, inputs: int) -> int:
        return self.group_size

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return shape[0] * (shape[1] * self.bits // 8 + shape[1] // self.group_size * (8 if "32" in self.dtype else 4))

    def record(self) -> Json:
        return record_of(self.bits, False, self.group_size, affine=self.dtype)

    def inputs_of(self, weight: Quantized) -> int:
        return weight.scales.shape[1] * self.group_size

    def dequantize(self, weight: Quantized, rows: Array | slice) -> Array:
        assert weight.zeros is not None
        codes = unpack_words(weight.codes[rows], self.bits, self.inputs_of(weight))
        values = codes.reshape(len(codes), -1, self.group_size) * weight.scales[rows][..., None]
        values += weight.zeros[rows][..., None]
        return values.reshape(len(codes), -1)

    def round_to_nearest(
        self, weight: Rows, threads: int = 1, importance: Array | None = None, amax: Callable[[], float] | None = None
    ) -> Rounded:
        from qpipe.formats.affine.rounding import round_rows
        from qpipe.formats.chunked import round_in_chunks

        return round_in_chunks(self, weight, threads, importance, 64, partial(round_rows, self))

    def noise(self, rounded: Rounded) -> Array:
        return np.square(rounded.weight.scales) / 12

    def shared(self, weights: Tensor, amax: float) -> Tensor:
        return weights.new_empty(len(weights), weights.shape[1] // self.group_size, 0)

    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, shared: Tensor, search: bool) -> Tensor:
        """[rows, 3]: the scale, the lowest level, and the bias."""
        from qpipe.formats.affine.searching import best_scales

        return best_scales(self, weights, feedback, importance, 1 if not search else 4 if self.bits == 8 else 32)

    def round(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        from qpipe.formats.candidates import Levels

        levels, losses = Levels(2**self.bits - 1).round(weights, feedback, importance, scales)
        return (levels - scales[:, 1:2]).round_(), levels * scales[:, :1], losses

    def pack(self, codes: Tensor, scales: Tensor) -> Quantized:
        sizes, biases = (scales[..., place].contiguous().cpu().numpy() for place in (0, 2))
        return Quantized(self, pack_words(codes.byte().cpu().numpy(), self.bits), sizes, biases)
