"""Evenly spaced integers: weight = scale * (code - zero), with an FP16 scale for each group of a row's inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qpipe.checkpoint.tensors import Array, Rows
from qpipe.formats.base import Format, InputRounding, Quantized, Rounded, record_of
from qpipe.support.files import Json

if TYPE_CHECKING:
    from torch import Tensor

PER_ROW = -1


@dataclass(frozen=True)
class IntegerFormat(Format):
    """Codes are uint8 [outputs, inputs * held_bits / 8], low nibble first; scales and zeros are [outputs, groups]."""

    bits: int
    symmetric: bool  # codes in two's complement, and no zero point
    group_size: int = PER_ROW
    rounds_inputs: bool = False

    def __str__(self) -> str:
        groups = "per row" if self.group_size == PER_ROW else f"g{self.group_size}"
        return f"int{self.bits} {'sym' if self.symmetric else 'asym'} {groups}"

    @property
    def input_rounding(self) -> InputRounding | None:
        return "token" if self.rounds_inputs else None

    @property
    def held_bits(self) -> int:
        return 4 if self.bits <= 4 else 8

    @property
    def largest(self) -> float:
        return 65504.0 * 2 ** (self.bits - 1)

    def group(self, inputs: int) -> int:
        return inputs if self.group_size == PER_ROW else self.group_size

    def groups(self, inputs: int) -> int:
        return inputs // self.group(inputs)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        bits_a_group = 16 + (0 if self.symmetric else self.bits)
        return shape[0] * (shape[1] * self.bits + self.groups(shape[1]) * bits_a_group) // 8

    def record(self) -> Json:
        return record_of(self.bits, self.symmetric, self.group_size, rounds_inputs=self.rounds_inputs)

    def inputs_of(self, weight: Quantized) -> int:
        return weight.codes.shape[1] * 8 // self.held_bits

    def unpack(self, codes: Array) -> Array:
        """One integer a weight."""
        kind = np.int8 if self.symmetric else np.uint8
        if self.bits == 8:
            return codes.view(kind)
        pairs = np.stack([(codes << 4).view(kind) >> 4, codes.view(kind) >> 4], axis=-1)
        return pairs.reshape(*codes.shape[:-1], -1)

    def unsigned(self, weight: Quantized) -> tuple[Array, Array]:
        """The codes [outputs, inputs] and the zero points [outputs, groups], both from 0."""
        codes, middle = self.unpack(weight.codes).view(np.uint8), np.uint8(2 ** (self.bits - 1))
        return (codes + middle, np.full(weight.scales.shape, middle)) if weight.zeros is None else (codes, weight.zeros)

    def dequantize(self, weight: Quantized, rows: Array | slice) -> Array:
        scales = weight.scales[rows].astype(np.float32)
        values = self.unpack(weight.codes[rows]).astype(np.float32).reshape(*scales.shape, -1)
        if weight.zeros is not None:
            values -= weight.zeros[rows][..., None]
        values *= scales[..., None]
        return values.reshape(len(scales), -1)

    def round_to_nearest(
        self, weight: Rows, threads: int = 1, importance: Array | None = None, amax: Callable[[], float] | None = None
    ) -> Rounded:
        from qpipe.formats.integer.rounding import round_to_integers

        return round_to_integers(weight, self, threads)

    def noise(self, rounded: Rounded) -> Array:
        return np.square(rounded.weight.scales.astype(np.float32)) / 12

    def shared(self, weights: Tensor, amax: float) -> Tensor:
        return weights.new_empty(len(weights), self.groups(weights.shape[1]), 0)

    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, shared: Tensor, search: bool) -> Tensor:
        """[rows, 2]: the scale and the lowest level."""
        count = 1 if not search else 4 if self.bits == 8 else 16
        if not weights.is_cpu:
            from qpipe.formats.integer.on_gpu import fit_on_gpu

            return fit_on_gpu(self, weights, feedback, importance, count)
        from qpipe.formats.integer.searching import best_scales

        return best_scales(self, weights, feedback, importance, count)

    def round(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not weights.is_cpu:
            from qpipe.formats.integer.on_gpu import round_on_gpu

            return round_on_gpu(self, weights, feedback, importance, scales)
        from qpipe.formats.integer.searching import step

        scale, lowest = scales[:, :1], scales[:, 1:]
        losses, levels = step(weights, feedback, importance, scale, lowest, 2**self.bits - 1)
        return levels if self.symmetric else levels - lowest, levels * scale, losses

    def pack(self, codes: Tensor, scales: Tensor) -> Quantized:
        packed = codes.short().byte()
        if self.held_bits == 4:
            packed = (packed[:, 0::2] & 15) | (packed[:, 1::2] << 4)
        zeros = None if self.symmetric else (-scales[..., 1]).byte().cpu().numpy()
        return Quantized(self, packed.cpu().numpy(), scales[..., 0].half().cpu().numpy(), zeros)


FALLBACK = IntegerFormat(8, symmetric=False)  # for the layers that a 4-bit recipe spares, as in NNCF


def as_integers(fmt: Format) -> IntegerFormat:
    """For a target whose plan has refused every other format."""
    assert isinstance(fmt, IntegerFormat)
    return fmt


def pack_nibbles(values: Array) -> Array:
    """A flat run of 4-bit values, two a byte, with a zero after an odd last one."""
    flat = np.pad(values.reshape(-1).astype(np.uint8) & 15, (0, values.size % 2))
    return flat[0::2] | (flat[1::2] << 4)
