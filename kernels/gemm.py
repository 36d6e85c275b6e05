"""W4A16 and W8A16 for prefill: a tensor-core GEMM. Its reference is `weight_only.matmul_reference`.

It computes the transposed product, because Hopper takes only the left operand from registers, where the unpacked
weights are.
"""

import triton
import triton.language as tl

from qpipe.kernels.epilogue import store_outputs
from qpipe.kernels.unpack import CHUNK, unpack_chunk

BAND = tl.constexpr(8)  # row tiles whose activations stay in the L2 cache while the weight passes by


@triton.jit
def tile_position(row_tiles: tl.tensor, output_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's row tile and output tile."""
    band, within = tl.program_id(0) // (BAND * output_tiles), tl.program_id(0) % (BAND * output_tiles)
    height = tl.minimum(row_tiles - band * BAND, BAND)
    return band * BAND + within % height, within // height


@triton.jit(do_not_specialize=["rows"])
def gemm(
    x: tl.tensor,
    words: tl.tensor,
    grids: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,  # were it not constant, a loop that may be empty would make ptxas serialize the products
    PADDED: tl.constexpr,  # rows of the packed weight
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,  # inputs that always share a grid
    ACTIVATION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    tl.static_assert(TILE_INPUTS == CHUNK)
    WORDS: tl.constexpr = CHUNK * BITS // 16
    row_tile, output_tile = tile_position(tl.cdiv(rows, TILE_ROWS), PADDED // TILE_OUTPUTS)
    first = output_tile * TILE_OUTPUTS
    row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = first + tl.arange(0, TILE_OUTPUTS)[:, None]
    column = tl.arange(0, CHUNK)[None, :]
    span = tl.arange(0, CHUNK // SPAN)[None, :] * SPAN
    x += row[:, None].to(tl.int64) * INPUTS + column
    words += output.to(tl.int64) * WORDS + tl.arange(0, WORDS)[None, :]

    sums = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for start in range(0, INPUTS, CHUNK):
        group = (start + span) // GROUP
        weights = unpack_chunk(
            tl.load(words), tl.load(grids + group.to(tl.int64) * PADDED + output), BITS, out.dtype.element_ty
        )
        inside = (start + column < INPUTS) | (INPUTS % TILE_INPUTS == 0)
        values = tl.load(x, mask=(row < rows)[:, None] & inside, other=0.0)
        sums = tl.dot(weights, values.to(weights.dtype).T, sums)
        x += CHUNK
        words += PADDED * WORDS
    store_outputs(sums, bias, out, first, row, rows, OUTPUTS, ACTIVATION)
