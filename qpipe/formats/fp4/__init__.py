"""E2M1 numbers. NVFP4 has an E4M3 scale for 16 inputs under a global one; MXFP4 has a power of two for 32."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from qpipe.checkpoint.minifloats import E2M1_PAIRS, E4M3, E8M0
from qpipe.checkpoint.tensors import Array, Rows
from qpipe.formats.base import Format, InputRounding, Quantized, Rounded, record_of
from qpipe.support.files import Json

if TYPE_CHECKING:
    from torch import Tensor

NVFP4_LARGEST = 6 * 448.0  # under a global scale of 1
_HEADROOM = 3  # for the larger scales of the search, and for columns that the solver stores larger


@dataclass(frozen=True)
class Ladder:
    """The scales that a group can have, as the bytes that stand for them. They rise."""

    mantissa_bits: int
    bias: int
    least: int
    most: int
    tries: tuple[int, ...]  # from the byte of the least scale that covers the group, which wins a tie


# NVFP4's subnormal scales are left out: vLLM's Marlin kernels can flush them to zero.
_LADDERS = {"nvfp4": Ladder(3, 7, 8, 126, (0, -1, -2, -3, 1, 2, 3, 4)), "mxfp4": Ladder(0, 127, 27, 252, (0, -1))}


@dataclass(frozen=True)
class Fp4Format(Format):
    """Codes are uint8 [outputs, inputs / 2], low nibble first. Scales are bytes, and `zeros` repeats the global scale.

    That is a power of two, so it is exact as a factor and as a divisor, and every weight is exact in BF16.
    """

    name: str
    rounds_inputs: bool = False
    bits = 4
    divides_rows = False

    def __str__(self) -> str:
        return self.name

    @property
    def input_rounding(self) -> InputRounding | None:
        return "fp4" if self.rounds_inputs else None

    @property
    def group_size(self) -> int:
        return 16 if self.has_global_scale else 32

    @property
    def has_global_scale(self) -> bool:
        return self.name == "nvfp4"

    @property
    def ladder(self) -> Ladder:
        return _LADDERS[self.name]

    @property
    def largest(self) -> float:
        return 2.0**120

    def group(self, inputs: int) -> int:
        return self.group_size

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return shape[0] * (shape[1] // 2 + shape[1] // self.group_size) + 4 * self.has_global_scale

    def record(self) -> Json:
        return record_of(4, True, self.group_size, fp4=self.name, rounds_inputs=self.rounds_inputs)

    def inputs_of(self, weight: Quantized) -> int:
        return 2 * weight.codes.shape[1]

    def global_scale(self, amax: float) -> float:
        if not (self.has_global_scale and 0 < amax < math.inf):
            return 1.0
        return 2.0 ** max(math.ceil(math.log2(_HEADROOM * amax / NVFP4_LARGEST)), -100)

    def dequantize(self, weight: Quantized, rows: Array | slice) -> Array:
        scales = (E4M3 if self.has_global_scale else E8M0)[weight.scales[rows]]
        scales *= 1 if weight.zeros is None else weight.zeros[rows]
        values = E2M1_PAIRS.take(weight.codes[rows], 0).reshape(*scales.shape, -1)
        values *= scales[..., None]
        return values.reshape(len(scales), -1)

    def round_to_nearest(
        self, weight: Rows, threads: int = 1, importance: Array | None = None, amax: Callable[[], float] | None = None
    ) -> Rounded:
        from qpipe.formats.chunked import amax_in, round_in_chunks
        from qpipe.formats.fp4.rounding import round_rows

        unit = self.global_scale((amax or partial(amax_in, weight))()) if self.has_global_scale else 1.0
        return round_in_chunks(self, weight, threads, importance, 64, partial(round_rows, self, unit))

    def shared(self, weights: Tensor, amax: float) -> Tensor:
        return weights.new_full((len(weights), weights.shape[1] // self.group_size, 1), self.global_scale(amax))

    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, shared: Tensor, search: bool) -> Tensor:
        """[rows, 4]: the scale, the lowest level, the scale's byte, and the global scale."""
        from qpipe.formats.fp4.solving import LEVELS, candidates

        return LEVELS.best(weights, feedback, importance, candidates(self.ladder, weights, shared, search))

    def round(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        from qpipe.formats.fp4.solving import LEVELS

        levels, losses = LEVELS.round(weights, feedback, importance, scales)
        return levels, levels * scales[:, :1], losses

    def pack(self, codes: Tensor, scales: Tensor) -> Quantized:
        from qpipe.formats.fp4.solving import code_bytes

        unit = scales[:, :1, 3].cpu().numpy() if self.has_global_scale else None
        return Quantized(self, code_bytes(codes), scales[..., 2].byte().cpu().numpy(), unit)
