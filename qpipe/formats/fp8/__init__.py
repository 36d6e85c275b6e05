"""E4M3 numbers, with a scale for all the matrices that a runtime fuses, for each row, or for each tile."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from qpipe.checkpoint.minifloats import E4M3
from qpipe.checkpoint.tensors import Array, Rows
from qpipe.formats.base import Format, InputRounding, Quantized, Rounded, record_of
from qpipe.support.files import Json

if TYPE_CHECKING:
    from torch import Tensor

FP8_LARGEST, SMALLEST_SCALE = 448.0, 2.0**-74
TILE = 128  # rows and columns
_INPUTS: dict[str, InputRounding] = {"tensor": "tensor", "row": "token", "block": "group"}


def scale_of(amaxes: Iterable[float], largest: float = FP8_LARGEST) -> float:
    """The float32 scale that takes the greatest of them to the largest code. Runtimes need it above zero."""
    return float(np.float32(max(*amaxes, 1e-20) / largest))


@dataclass(frozen=True)
class Fp8Format(Format):
    """Codes are uint8 [outputs, inputs]; the float32 scales are repeated for each row.

    A row's scale is exact in BF16. A tile's is a power of two, which DeepGEMM would otherwise round to again.
    """

    scope: str = "tensor"  # or "row", or "block": only plain rounding sees a whole tile
    bits = 8
    divides_rows = False

    def __str__(self) -> str:
        return {"tensor": "fp8", "row": "fp8 per row", "block": f"fp8 {TILE}x{TILE}"}[self.scope]

    @property
    def input_rounding(self) -> InputRounding:
        return _INPUTS[self.scope]

    @property
    def largest(self) -> float:
        return float(np.finfo(np.float32).max)

    def group(self, inputs: int) -> int:
        return TILE if self.scope == "block" else inputs

    def nbytes(self, shape: tuple[int, ...]) -> int:
        scales = {"tensor": 4, "row": 2 * shape[0], "block": 2 * -(-shape[0] // TILE) * (shape[1] // TILE)}
        return shape[0] * shape[1] + scales[self.scope]

    def record(self) -> Json:
        scope = "" if self.scope == "tensor" else self.scope
        return record_of(8, True, TILE if scope == "block" else -1, fp8=True, scope=scope)

    def inputs_of(self, weight: Quantized) -> int:
        return weight.codes.shape[1]

    def dequantize(self, weight: Quantized, rows: Array | slice) -> Array:
        scales = weight.scales[rows]
        return (E4M3[weight.codes[rows]].reshape(*scales.shape, -1) * scales[..., None]).reshape(len(scales), -1)

    def round_to_nearest(
        self, weight: Rows, threads: int = 1, importance: Array | None = None, amax: Callable[[], float] | None = None
    ) -> Rounded:
        from qpipe.formats.chunked import amax_in, round_in_chunks
        from qpipe.formats.fp8.rounding import round_rows

        scale = scale_of([(amax or partial(amax_in, weight))()]) if self.scope == "tensor" else 0
        return round_in_chunks(self, weight, threads, importance, TILE, partial(round_rows, self, scale))

    def shared(self, weights: Tensor, amax: float) -> Tensor:
        assert self.scope != "block"
        if self.scope == "tensor":
            return weights.new_full((len(weights), 1, 1), scale_of([amax]))
        return (weights.abs().amax(1) / FP8_LARGEST).clamp(min=SMALLEST_SCALE).bfloat16().float()[:, None, None]

    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, shared: Tensor, search: bool) -> Tensor:
        return shared

    def round(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not weights.is_cpu:
            from qpipe.kernels.solver_round import round_group

            return round_group(weights, feedback, importance, scales)
        from qpipe.formats.fp8.rounding import levels_of

        levels, misses = levels_of(weights, feedback, scales)
        return levels, levels * scales, (importance * misses.square()).sum(1, keepdim=True)

    def pack(self, codes: Tensor, scales: Tensor) -> Quantized:
        from qpipe.formats.fp8.rounding import fp8_bytes

        return Quantized(self, fp8_bytes(codes), scales[..., 0].cpu().numpy(), None)


FP8 = Fp8Format()
