"""E4M3 numbers, with one float32 scale for all the matrices that a runtime fuses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qpipe.checkpoint.minifloats import E4M3
from qpipe.checkpoint.tensors import Array, Rows
from qpipe.formats.base import Format, Quantized, Rounded, record_of
from qpipe.support.files import Json

if TYPE_CHECKING:
    from torch import Tensor

FP8_LARGEST = 448.0


def scale_of(amaxes: Iterable[float], largest: float = FP8_LARGEST) -> float:
    """The float32 scale that takes the greatest of them to the largest code. Runtimes need it above zero."""
    return float(np.float32(max(*amaxes, 1e-20) / largest))


@dataclass(frozen=True)
class Fp8Format(Format):
    """Codes are uint8 [outputs, inputs]; the scale is repeated for each row."""

    bits = 8

    def __str__(self) -> str:
        return "fp8"

    @property
    def largest(self) -> float:
        return float(np.finfo(np.float32).max)

    def group(self, inputs: int) -> int:
        return inputs

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return shape[0] * shape[1] + 4

    def record(self) -> Json:
        return record_of(8, True, -1, fp8=True)

    def inputs_of(self, weight: Quantized) -> int:
        return weight.codes.shape[1]

    def dequantize(self, weight: Quantized, rows: Array | slice) -> Array:
        return E4M3[weight.codes[rows]] * weight.scales[rows]

    def round_to_nearest(
        self, weight: Rows, threads: int = 1, importance: Array | None = None, amax: Callable[[], float] | None = None
    ) -> Rounded:
        from qpipe.formats.fp8.rounding import round_to_fp8

        assert amax is not None
        return round_to_fp8(weight, scale_of([amax()]), threads)

    def shared(self, weights: Tensor, amax: float) -> Tensor:
        return weights.new_full((len(weights), 1, 1), scale_of([amax]))

    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, shared: Tensor, search: bool) -> Tensor:
        return shared

    def round(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not weights.is_cpu:
            from qpipe.kernels.solver_round import round_group

            return round_group(weights, feedback, importance, scales)
        from qpipe.formats.fp8.rounding import levels_of

        levels, misses = levels_of(weights, feedback, float(scales[0, 0]))
        return levels, levels * scales, (importance * misses.square()).sum(1, keepdim=True)

    def pack(self, codes: Tensor, scales: Tensor) -> Quantized:
        from qpipe.formats.fp8.rounding import fp8_bytes

        return Quantized(self, fp8_bytes(codes), scales[..., 0].cpu().numpy(), None)


FP8 = Fp8Format()
