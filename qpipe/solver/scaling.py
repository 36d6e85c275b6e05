"""Activation-aware scaling (AWQ, Lin 2023), for layers that share an input:
a column that is stored larger is rounded more finely.

A group's step follows its largest weight, so a scale also coarsens the column's neighbours. The scales minimise
sum over groups of (sum of importance / scale²) x (sum over rows of the largest scaled weight²), with a p-norm standing
in for the largest. Unlike AWQ's one exponent, that fits every channel separately.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_POWER = 8
_ROUNDS = 16
_LIMIT = 4.0  # a channel that calibration finds idle may not be on other text


def channel_scales(samples: Sequence[Tensor], importance: Tensor, group: int, sources: Tensor) -> Tensor:
    """One scale a producing row. `samples` has rows of each layer; column j is produced by row `sources[j]`.

    The scales are on the CPU whatever the device: `index_add_` has a fixed order only there.
    """
    weights = torch.cat([rows / rows.norm().clamp(min=1e-30) for rows in samples]).abs()
    grouped = weights.view(len(weights), -1, group).transpose(0, 1)  # [groups, rows, group]
    amax = grouped.amax(2, keepdim=True).clamp(min=1e-12)
    powers, sizes = (grouped / amax).clamp(min=1e-2).pow(_POWER).contiguous(), amax.square()
    costs = (importance / importance.max()).view(-1, 1, group)
    scales = torch.ones(int(sources.max()) + 1)

    def by_source(values: Tensor) -> Tensor:
        return torch.zeros_like(scales).index_add_(0, sources, values.flatten().cpu()).clamp(min=1e-35)

    for _ in range(_ROUNDS):
        spread = scales[sources].view(-1, 1, group).to(weights.device)
        raised, noise = spread.pow(_POWER), costs / spread.square()
        sums = powers @ raised.mT
        ranges = sizes * sums.pow(2 / _POWER)
        gain = noise * ranges.sum(1, keepdim=True)
        harm = noise.sum(2, keepdim=True) * raised * ((ranges / sums).mT @ powers)
        scales = (scales * (by_source(gain) / by_source(harm)).pow(1.5 / (_POWER + 2))).clamp(1 / _LIMIT, _LIMIT)
    return scales
