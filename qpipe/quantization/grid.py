"""Grids, and a matrix stored on one."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qpipe.checkpoint.tensors import Array, decode_blocks
from qpipe.quantization.blocks.types import BLOCK_TYPES

PER_ROW = -1
FP8_LARGEST = 448.0
_BYTES = np.arange(256)
_FP8_SIZES = np.where(_BYTES & 120, (8 + (_BYTES & 7)) * 2.0 ** ((_BYTES >> 3 & 15) - 10), (_BYTES & 7) * 2.0**-9)
FP8_VALUES = np.where(_BYTES & 127 == 127, np.nan, np.where(_BYTES < 128, _FP8_SIZES, -_FP8_SIZES)).astype(np.float32)


@dataclass(frozen=True)
class Grid:
    """weight = scale * (code - zero), with a scale for every `group_size` inputs of a row; or a block type."""

    bits: int
    symmetric: bool  # signed codes and no zero point
    group_size: int = PER_ROW
    block: str = ""
    fp8: bool = False  # codes are E4M3 numbers, and the layers that read one input have one float32 scale

    @property
    def held_bits(self) -> int:
        """What a code takes in `Quantized`."""
        return 4 if self.bits <= 4 else 8

    @property
    def largest(self) -> float:
        """The greatest weight that FP16 scales are sure to reach."""
        if self.fp8:
            return float(np.finfo(np.float32).max)
        return 65504.0 * (1 if self.block and not self.symmetric else 2 ** (self.bits - 1) - bool(self.block))

    def groups(self, inputs: int) -> int:
        return 1 if self.group_size == PER_ROW else inputs // self.group_size

    def size(self, shape: tuple[int, ...]) -> int:
        """Bytes for a matrix: codes, FP16 scales, and zero points as wide as the codes."""
        if self.block:
            return shape[0] * shape[1] // BLOCK_TYPES[self.block].values * BLOCK_TYPES[self.block].size
        if self.fp8:
            return shape[0] * shape[1] + 4
        bits_a_group = 16 + (0 if self.symmetric else self.bits)
        return shape[0] * (shape[1] * self.bits + self.groups(shape[1]) * bits_a_group) // 8

    def __str__(self) -> str:
        groups = "per row" if self.group_size == PER_ROW else f"g{self.group_size}"
        return self.block or "fp8" * self.fp8 or f"int{self.bits} {'sym' if self.symmetric else 'asym'} {groups}"


def block_grid(name: str) -> Grid:
    kind = BLOCK_TYPES[name]
    return Grid(kind.bits, not kind.has_offset, kind.group, name)


BACKUP = Grid(8, symmetric=False)  # for the layers that a 4-bit recipe spares, as in NNCF
FP8 = Grid(8, symmetric=True, fp8=True)


@dataclass(frozen=True)
class Quantized:
    """For a block type, `scales` has each block's FP16 numbers and `codes` the rest of its bytes."""

    grid: Grid
    codes: Array  # uint8 [outputs, inputs * held_bits / 8]; low nibble first; two's complement if symmetric
    scales: Array  # float [outputs, groups]
    zeros: Array | None  # uint8 [outputs, groups]

    @property
    def shape(self) -> tuple[int, int]:
        if self.grid.block:
            kind = BLOCK_TYPES[self.grid.block]
            return len(self.codes), self.scales.shape[1] // (1 + kind.has_offset) * kind.values
        return len(self.codes), self.codes.shape[1] * 8 // self.grid.held_bits

    def floats(self, rows: Array | slice = slice(None)) -> Array:
        """The weights that the codes stand for, in float32."""
        if self.grid.block:
            blocks = BLOCK_TYPES[self.grid.block].assemble(self.codes[rows], self.scales[rows])
            return decode_blocks(blocks, self.grid.block.upper())
        scales = self.scales[rows].astype(np.float32)
        if self.grid.fp8:
            return FP8_VALUES[self.codes[rows]] * scales
        values = unpack(self.codes[rows], self.grid).astype(np.float32).reshape(*scales.shape, -1)
        if self.zeros is not None:
            values -= self.zeros[rows][..., None]
        values *= scales[..., None]
        return values.reshape(len(scales), -1)

    def unsigned(self) -> tuple[Array, Array]:
        """A uniform grid's codes [outputs, inputs] and zero points [outputs, groups], both from 0."""
        codes, middle = unpack(self.codes, self.grid).view(np.uint8), np.uint8(2 ** (self.grid.bits - 1))
        if self.zeros is None:
            return codes + middle, np.full(self.scales.shape, middle)
        return codes, self.zeros


def scale_of(peaks: Iterable[float], largest: float = FP8_LARGEST) -> float:
    """The float32 scale that takes the greatest peak to the largest code. Runtimes need it above zero."""
    return float(np.float32(max(*peaks, 1e-20) / largest))


def unpack(codes: Array, grid: Grid) -> Array:
    """One integer a weight."""
    kind = np.int8 if grid.symmetric else np.uint8
    if grid.bits == 8:
        return codes.view(kind)
    pairs = np.stack([(codes << 4).view(kind) >> 4, codes.view(kind) >> 4], axis=-1)
    return pairs.reshape(*codes.shape[:-1], -1)


def pack_nibbles(values: Array) -> Array:
    """A flat run of 4-bit values, two a byte, with a zero after an odd last one."""
    flat = np.pad(values.reshape(-1).astype(np.uint8) & 15, (0, values.size % 2))
    return flat[0::2] | (flat[1::2] << 4)
