"""W4A16 and W8A16 for decode: a split-K GEMV. Its reference is `weight_only.matmul_reference`.

Each warp of a program takes its own chunks of the inputs, and the program adds their sums in a fixed order. So a small
layer fills the device with no atomics, no workspace and no second launch.
"""

import triton
import triton.language as tl

from qpipe.kernels.epilogue import store_outputs
from qpipe.kernels.unpack import CHUNK, unpack_chunk


@triton.jit(do_not_specialize=["rows"])
def gemv(
    x: tl.tensor,
    words: tl.tensor,
    grids: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,  # rows of the packed weight
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,  # inputs that always share a grid
    ACTIVATION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    SPLITS: tl.constexpr = TILE_INPUTS // CHUNK
    CHUNKS: tl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    WORDS: tl.constexpr = CHUNK * BITS // 16
    first = tl.program_id(0) * TILE_OUTPUTS
    row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    line = tl.arange(0, SPLITS * TILE_OUTPUTS)[:, None]  # the splits' weight tiles, stacked
    split, output = line // TILE_OUTPUTS, first + line % TILE_OUTPUTS
    column = tl.arange(0, SPLITS)[:, None, None] * CHUNK + tl.arange(0, CHUNK)[None, None, :]
    span = tl.arange(0, CHUNK // SPAN)[None, :] * SPAN
    x += row[None, :, None].to(tl.int64) * INPUTS + column
    words += (split.to(tl.int64) * PADDED + output) * WORDS + tl.arange(0, WORDS)[None, :]

    sums = tl.zeros((SPLITS, TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for chunk in range(0, CHUNKS, SPLITS):
        present = (chunk + split < CHUNKS) | (CHUNKS % SPLITS == 0)
        group = ((chunk + split) * CHUNK + span) // GROUP
        weights = unpack_chunk(
            tl.load(words, mask=present, other=0),
            tl.load(grids + group.to(tl.int64) * PADDED + output, mask=present, other=0),
            BITS,
            out.dtype.element_ty,
        ).reshape(SPLITS, TILE_OUTPUTS, CHUNK)
        inside = (chunk * CHUNK + column < INPUTS) | (INPUTS % TILE_INPUTS == 0)
        values = tl.load(x, mask=(row < rows)[None, :, None] & inside, other=0.0)
        sums = tl.dot(weights, values.to(weights.dtype).permute(0, 2, 1), sums)
        x += TILE_INPUTS
        words += SPLITS * PADDED * WORDS
    store_outputs(tl.sum(sums, 0), bias, out, first, row, rows, OUTPUTS, ACTIVATION)
