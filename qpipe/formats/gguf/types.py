"""The block types that qpipe writes. In all of them, weight = D * scale * level + offset.

D is an FP16 number for each block. A k-quant has small integer scales, and offsets that are -M times a small integer,
for each group of a block; in the other types the block is one group, its scale is 1, and its offset is M.
"""

from dataclasses import dataclass

import numpy as np

from qpipe.checkpoint.tensors import Array


@dataclass(frozen=True)
class BlockType:
    name: str
    bits: int
    size: int  # bytes
    lowest: int  # level
    group: int = 32
    scales: tuple[int, int] | None = None  # the ends of a k-quant's integer scales
    narrow: str | None = None  # the type for rows that are no multiple of a k-quant's 256 values
    halves_last: bool = False  # where D and M are in the block
    table: tuple[int, ...] = ()  # levels that are not evenly spaced
    has_codebook: bool = False  # see `codebooks`

    @property
    def values(self) -> int:
        return 256 if self.scales else 64 if self.group == 16 else 32

    @property
    def has_offset(self) -> bool:
        return self.lowest == 0

    @property
    def highest(self) -> int:
        return self.table[-1] if self.table else min(self.lowest + 2**self.bits - 1, 127)

    def assemble(self, codes: Array, halves: Array) -> Array:
        """Rows of whole blocks, from each block's D and M and the rest of its bytes."""
        count = halves.shape[1] // (1 + self.has_offset)
        parts = [np.ascontiguousarray(part).view(np.uint8).reshape(len(codes), count, -1) for part in (halves, codes)]
        return np.concatenate(parts[::-1] if self.halves_last else parts, 2).reshape(len(codes), -1)


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        BlockType("iq2_s", 2, 82, -43, 16, (0, 15), "iq4_nl", has_codebook=True),
        BlockType("q2_k", 2, 84, 0, 16, (0, 15), "q4_0", halves_last=True),
        BlockType("iq3_xxs", 3, 98, -62, 32, (0, 15), "iq4_nl", has_codebook=True),
        BlockType("iq3_s", 3, 110, -15, 32, (0, 15), "iq4_nl", has_codebook=True),
        BlockType("q3_k", 3, 110, -4, 16, (-32, 31), "q4_0", halves_last=True),
        BlockType("iq4_xs", 4, 136, -127, 32, (-32, 31), "iq4_nl", table=_NONLINEAR),
        BlockType("q4_0", 4, 18, -8),
        BlockType("iq4_nl", 4, 18, -127, table=_NONLINEAR),
        BlockType("q4_k", 4, 144, 0, 32, (0, 63), "q5_0"),
        BlockType("q4_1", 4, 20, 0),
        BlockType("q5_0", 5, 22, -16),
        BlockType("q5_k", 5, 176, 0, 32, (0, 63), "q5_1"),
        BlockType("q5_1", 5, 24, 0),
        BlockType("q6_k", 6, 210, -32, 16, (-128, 127), "q8_0", halves_last=True),
        BlockType("q8_0", 8, 34, -127),
    )
}
# These hold `Fp4Format`'s codes and scales. NVFP4's global scale is a tensor of its own.
FP4_TYPES = {kind.name: kind for kind in (BlockType("mxfp4", 4, 17, -6), BlockType("nvfp4", 4, 36, -6, 16))}


def fitting(name: str, inputs: int) -> BlockType | None:
    """The type, or what llama.cpp falls back to for rows of this length; None for floats."""
    kind = BLOCK_TYPES[name]
    kind = BLOCK_TYPES[kind.narrow] if kind.narrow and inputs % kind.values else kind
    return None if inputs % kind.values else kind
