"""What every format does, and a matrix stored in one.

The plan imports the formats, so they import torch and Numba only inside the methods that compute.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Literal

from qpipe.checkpoint.tensors import Array, Rows
from qpipe.support.files import Json

if TYPE_CHECKING:
    from torch import Tensor

# To the weights' own type, with a measured scale, one for each token, or one for each 128 of its values; or to NVFP4.
InputRounding = Literal["tensor", "token", "group", "fp4"]


@dataclass(frozen=True)
class Quantized:
    """What `codes`, `scales` and `zeros` hold is the format's to say. Each has a row for each of the matrix's."""

    format: Format
    codes: Array
    scales: Array
    zeros: Array | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.format.inputs_of(self)

    def floats(self, rows: Array | slice = slice(None)) -> Array:
        return self.format.dequantize(self, rows)


@dataclass(frozen=True)
class Rounded:
    weight: Quantized
    row_errors: Array  # each row's sum of squared errors
    row_energy: Array  # each row's sum of squares
    is_finite: bool  # whether the weight was; the rest means nothing otherwise

    @property
    def error(self) -> float:
        """The error's norm over the weight's."""
        return math.sqrt(self.row_errors.sum() / (self.row_energy.sum() or 1))


class Format(ABC):
    """A frozen value.

    The solver calls `shared`, then `fit` and `round` for each group of columns, then `pack`. There, `feedback[k, j]` is
    the share of column k's error that column j < k takes on, and `importance` weighs the columns. `amax` is the largest
    magnitude in all the matrices that a runtime fuses with this one. On a GPU, only `pack` waits for the device.
    """

    bits: int
    keeps_order = False  # a group's columns are rounded in their stored order
    divides_rows = True  # its scales can take on a divisor for each row
    float_type = "float16"  # of those scales, and of a norm that a fold changes

    @property
    def input_rounding(self) -> InputRounding | None:
        """What the runtime does to the layer's inputs."""
        return None

    @property
    @abstractmethod
    def largest(self) -> float:
        """The greatest weight that the scales are sure to reach."""

    @abstractmethod
    def nbytes(self, shape: tuple[int, ...]) -> int:
        """Of a matrix, with its scales and zero points."""

    @abstractmethod
    def record(self) -> Json:
        """As reports and stages store it."""

    @abstractmethod
    def inputs_of(self, weight: Quantized) -> int: ...

    @abstractmethod
    def dequantize(self, weight: Quantized, rows: Array | slice) -> Array:
        """In float32."""

    @abstractmethod
    def round_to_nearest(
        self, weight: Rows, threads: int = 1, importance: Array | None = None, amax: Callable[[], float] | None = None
    ) -> Rounded:
        """A BF16, FP16 or FP32 matrix, with no float copy of it. The result does not depend on `threads`."""

    def noise(self, rounded: Rounded) -> Array:
        """The variance of a weight's rounding error: [rows, runs of columns]."""
        return rounded.row_errors[:, None] / rounded.weight.shape[1]

    @abstractmethod
    def group(self, inputs: int) -> int:
        """How many columns share the scales that `fit` chooses."""

    @abstractmethod
    def shared(self, weights: Tensor, amax: float) -> Tensor:
        """Global or super-block scales, which are fixed before any group is rounded: [rows, groups, any number]."""

    @abstractmethod
    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, shared: Tensor, search: bool) -> Tensor:
        """A group's scales, [rows, any number]."""

    @abstractmethod
    def round(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For some columns of a group: their codes, the values that those stand for, and each row's loss."""

    @abstractmethod
    def pack(self, codes: Tensor, scales: Tensor) -> Quantized:
        """From [rows, inputs] and [rows, groups, any number]."""


def record_of(bits: int, symmetric: bool, group_size: int, block: str = "", fp8: bool = False, **more: object) -> Json:
    found = {"bits": bits, "symmetric": symmetric, "group_size": group_size, "block": block, "fp8": fp8}
    return found | {key: value for key, value in more.items() if value}


@cache
def pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)
