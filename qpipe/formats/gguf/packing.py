"""Codes and scales -> the bytes of each block type. The `gguf` package's decoders are the test of this module."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.formats.base import Format, Quantized
from qpipe.formats.fp4 import Fp4Format
from qpipe.formats.gguf import BlockFormat
from qpipe.formats.gguf.types import BLOCK_TYPES, FP4_TYPES, BlockType
from qpipe.formats.integer import IntegerFormat

if TYPE_CHECKING:
    from torch import Tensor

Values = TypeVar("Values", Array, "Tensor")  # a GPU packs its own results, so that only bytes come to the host
SCALE, LOWEST, STEPS, OFFSET, D, M = range(6)  # a group's parameters; STEPS and OFFSET as the type stores them


def merged(values: Values, bits: int, width: int) -> Values:
    """[blocks, n]: the low bits of each run of `width` values share bytes with those of the next runs, lowest first."""
    runs = (values & (2**bits - 1)).reshape(len(values), -1, 8 // bits, width)
    found = runs[:, :, 0] | runs[:, :, 1] << bits
    for run in range(2, 8 // bits):
        found |= runs[:, :, run] << (run * bits)
    return found.reshape(len(values), -1)


def _six_bit_pairs(scales: Values, offsets: Values) -> list[Values]:
    first, second = (own[:, :4] | (own[:, 4:] >> 4 << 6) for own in (scales, offsets))
    return [first, second, (scales[:, 4:] & 15) | (offsets[:, 4:] << 4)]


def fields_of(kind: BlockType, codes: Values, scales: Values, offsets: Values) -> list[Values]:
    """Each block's bytes but for D and M. All is uint8 with a row for each block."""
    match kind.name:
        case "q2_k":
            return [scales | offsets << 4, merged(codes, 2, 32)]
        case "q3_k":
            raised = scales + 32
            return [
                merged(codes >> 2, 1, 32),
                merged(codes, 2, 32),
                merged(raised, 4, 8),
                merged(raised >> 4, 2, 4),
            ]
        case "q4_k" | "q5_k":
            fields: list[Values] = _six_bit_pairs(scales, offsets)
            if kind.bits == 5:
                fields.append(merged(codes >> 4, 1, 32))
            fields.append(merged(codes, 4, 32))
            return fields
        case "q6_k":
            return [merged(codes, 4, 64), merged(codes >> 4, 2, 32), scales]
        case "iq4_xs":
            raised = scales + 32
            return [merged(raised >> 4, 2, 1), merged(raised, 4, 1), merged(codes, 4, 16)]
        case "q5_0" | "q5_1":
            return [merged(codes >> 4, 1, 1), merged(codes, 4, 16)]
        case "q8_0":
            return [codes - 127]
    return [merged(codes, 4, 16)]


def halves_of(kind: BlockType, fitted: Values) -> Values:
    """Each block's D, and its M if it has one."""
    halves = fitted[:, :: kind.values // kind.group, D : M + 1] if kind.scales else fitted[:, :, STEPS : OFFSET + 1]
    return halves[..., : 1 + kind.has_offset]


def pack_blocks(kind: BlockType, codes: Array, fitted: Array) -> Quantized:
    """`codes` count levels from the lowest: uint8 [rows, inputs]. `fitted` is [rows, groups, parameters]."""
    rows, groups = len(codes), kind.values // kind.group
    integers = fitted[:, :, STEPS : OFFSET + 1] if kind.scales else np.zeros((1, 1, 2))
    scales, offsets = (integers[..., own].astype(np.int8).view(np.uint8).reshape(-1, groups) for own in (0, 1))
    packed = np.concatenate(fields_of(kind, codes.reshape(-1, kind.values), scales, offsets), 1)
    stored = halves_of(kind, fitted).astype(np.float16).reshape(rows, -1)
    return Quantized(BlockFormat(kind.name), packed.reshape(rows, -1), stored, None)


def holding_type(fmt: Format, inputs: int) -> BlockType | None:
    """The type that stores a format with no change of any value."""
    if isinstance(fmt, Fp4Format):
        return FP4_TYPES[fmt.name]
    if not isinstance(fmt, IntegerFormat):
        return fmt.kind if isinstance(fmt, BlockFormat) else None
    is_held = fmt.symmetric and fmt.bits in (4, 8) and fmt.group(inputs) % 32 == 0
    return BLOCK_TYPES[f"q{fmt.bits}_0"] if is_held else None


def block_rows(weight: Quantized, rows: Array | slice) -> Array:
    """Some rows as GGUF stores them."""
    kind = holding_type(weight.format, weight.shape[1])
    assert kind is not None
    codes, halves = weight.codes[rows], weight.scales[rows]
    if isinstance(weight.format, Fp4Format):
        nibbles = merged(np.stack([codes, codes >> 4], 2).reshape(-1, kind.values), 4, kind.group // 2)
        return np.concatenate([halves.reshape(len(nibbles), -1), nibbles], 1).reshape(len(codes), -1)
    if isinstance(weight.format, IntegerFormat):
        halves = halves.repeat(weight.shape[1] // 32 // halves.shape[1], axis=1)
        levels = weight.format.unpack(codes).view(np.uint8)
        codes = levels if kind.bits == 8 else merged(levels + np.uint8(8), 4, 16)
    return kind.assemble(codes, halves)
