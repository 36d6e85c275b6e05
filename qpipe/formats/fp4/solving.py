"""FP4's candidate scales and codes for the solver. `rounding` tries the same scales."""

import torch
from torch import Tensor

from qpipe.checkpoint.minifloats import E2M1
from qpipe.checkpoint.tensors import Array
from qpipe.formats.candidates import Levels, constant
from qpipe.formats.fp4 import Ladder

LEVELS = Levels(table=tuple(sorted(E2M1.tolist())))


def candidates(ladder: Ladder, weights: Tensor, unit: Tensor, search: bool) -> Tensor:
    """A ladder's byte is the top of a float32, with another bias."""
    shift, offset = 23 - ladder.mantissa_bits, (127 - ladder.bias) << ladder.mantissa_bits
    needed = (weights.abs().amax(1, keepdim=True) / (6 * unit)).view(torch.int32)
    covering = ((needed - 1) >> shift) + (1 - offset)
    stored = (covering + constant(ladder.tries[: None if search else 1], weights.device)).clamp(
        ladder.least, ladder.most
    )
    scales = ((stored.int() + offset) << shift).view(torch.float32) * unit
    return torch.stack([scales, torch.full_like(scales, LEVELS.table[0]), stored, unit.expand_as(scales)], 2)


def code_bytes(levels: Tensor) -> Array:
    sizes = levels.abs()
    codes = torch.where(sizes <= 2, 2 * sizes, (sizes + 2).clamp(max=7)).byte() | (levels < 0).byte() << 3
    return (codes[:, 0::2] | codes[:, 1::2] << 4).cpu().numpy()
