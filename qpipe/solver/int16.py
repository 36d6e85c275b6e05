"""Float32 matrix products in 16-bit integers, which x86 processors multiply nearly twice as fast.

An operand is a set of vectors, cut into runs. Each run is scaled to one length, so that no sum of products overflows
32 bits (Cauchy-Schwarz); the runs' sums are added as floats. A value is off by up to 3e-5 of its run's length, so small
values beside a huge one lose their digits. A run with a NaN or an infinity gives no finite result.

Integer sums are exact: how a product is shared among threads changes no bit of it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.solver.int16_loops import HEADER, PANEL, RUN, add_tiles, pack_panels


@dataclass(frozen=True)
class Packed:
    panels: Array  # see `int16_loops`
    length: int  # of a vector

    @staticmethod
    def empty(vectors: int, length: int) -> "Packed":
        shape = (-(-length // RUN), -(-vectors // PANEL), HEADER + 2 * -(-min(length, RUN) // 4), PANEL)
        return Packed(torch.empty(shape, dtype=torch.int32).numpy(), length)  # torch aligns it to a cache line

    def fill(self, vectors: Tensor, start: int = 0) -> None:
        """With [vectors, values] that lie from `start` on, which is the start of a run."""
        (count, length), (down, across) = vectors.shape, vectors.stride()
        flat = vectors.as_strided([(count - 1) * down + (length - 1) * across + 1], [1])
        pack_panels(flat.numpy(), count, length, down, across, self.panels[start // RUN :])


def pack(vectors: Tensor) -> Packed:
    packed = Packed.empty(*vectors.shape)
    packed.fill(vectors)
    return packed


def multiply(left: Packed, right: Packed, out: Tensor, rows: slice = slice(None), *, add: bool = False) -> None:
    """out[rows] = left[rows] rightᵀ, or += with `add`. `out` is contiguous, and `rows` starts at a panel.

    If both operands are the same one, what lies above the diagonal is undefined.
    """
    first, stop, _ = rows.indices(len(out))
    add_tiles(left.panels, right.panels, left.length, out.numpy(), first, stop, add, left is right)
