"""The i-quants below 4 bits. Eight weights are a scale times signs times one or two vectors of a codebook.

A group's scale is an odd multiple, from 1 to 31, of a share of its block's D.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.formats.base import Quantized
from qpipe.formats.gguf import BlockFormat
from qpipe.formats.gguf.packing import merged

if TYPE_CHECKING:
    from torch import Tensor

RUN = 8  # weights that are coded at once


@dataclass(frozen=True)
class Rules:
    share: float  # of D
    by_rms: float  # a group's likely scale is this times its RMS, plus `by_amax` times its amax
    by_amax: float
    has_parity: bool = False  # a run has an even number of negative weights


# Fitted to Student's t weights. A vector's levels end at 43, 62 and 15.
_RULES = {
    "iq2_s": Rules(1 / 8, 0.0133, 0.0147),
    "iq3_xxs": Rules(1 / 4, 0.0060, 0.0136, has_parity=True),
    "iq3_s": Rules(1, 0.0117, 0.0615),
}
_TRIES = (0, -1, 1, -2, 2)  # steps of the integer scale from the likely one
_LIKELY_AT_MOST = 29  # times the share of D, which leaves the widest group a step up


@cache
def vectors_of(name: str) -> Array:
    """[entries, 4 or 8], all above zero."""
    from gguf import quants

    kind = getattr(quants, name.upper())
    kind.init_grid()
    return np.array(kind.grid[0, 0], np.float32)


@dataclass(frozen=True)
class CodebookFormat(BlockFormat):
    """To the solver, a weight's code is its vector's number from 1, with the weight's sign."""

    keeps_order = True
    _rows_at_once = 512

    @property
    def rules(self) -> Rules:
        return _RULES[self.name]

    def _likely(self, groups: Tensor) -> Tensor:
        amax = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
        rms = (groups / amax).square().mean(-1, keepdim=True).sqrt()
        return amax * (self.rules.by_rms * rms + self.rules.by_amax)

    def _round_rows(self, importance: Array, floats: Array) -> tuple[Quantized, Array]:
        import torch

        weights, size = torch.from_numpy(floats), self.kind.group
        shared, codes, scales, errors = self.shared(weights, 0), [], [], np.zeros(len(floats))
        for number, costs in enumerate(torch.from_numpy(importance).split(size)):
            own = weights[:, number * size : (number + 1) * size]
            scales.append(self.fit(own, None, costs, shared[:, number], True))
            found, values, _ = self.round(own, None, costs, scales[-1])
            codes.append(found)
            errors += np.square((own - values).numpy(), dtype=np.float64).sum(1)
        return self.pack(torch.cat(codes, 1), torch.stack(scales, 1)), errors

    def shared(self, weights: Tensor, amax: float) -> Tensor:
        likely = self._likely(weights.reshape(len(weights), -1, 256 // self.kind.group, self.kind.group))
        halves = (likely.amax(2, keepdim=True) / (_LIKELY_AT_MOST * self.rules.share)).clamp(2.0**-24, 65504)
        return halves.half().float().expand_as(likely).flatten(1, 2)

    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, shared: Tensor, search: bool) -> Tensor:
        """[rows, 3]: the scale, the integer that stands for it, and D."""
        import torch

        from qpipe.formats.candidates import constant

        unit, tries = shared * self.rules.share, constant(_TRIES[: None if search else 1], weights.device)
        stored = ((self._likely(weights) / (2 * unit)).floor() + tries).clamp(0, 15)
        if search:
            losses = self._coded(weights, feedback, importance, (2 * stored + 1) * unit)[2]
            stored = stored.take_along_dim(losses.argmin(1, keepdim=True), 1)
        return torch.cat([(2 * stored + 1) * unit, stored, shared], 1)

    def round(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        codes, values, losses = self._coded(weights, feedback, importance, scales[:, :1])
        return codes[:, 0], values[:, 0], losses

    def _coded(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        from qpipe.formats.gguf import vector_search

        search = vector_search.on_cpu if weights.is_cpu else vector_search.by_products
        return search(self.name, self.rules.has_parity, weights, feedback, importance, scales)

    def pack(self, codes: Tensor, scales: Tensor) -> Quantized:
        signed, fitted = codes.short().cpu().numpy().reshape(-1, 256), scales.cpu().numpy()
        numbers = np.abs(signed[:, :: vectors_of(self.name).shape[1]]) - 1
        low, high = (numbers & 255).astype(np.uint8), (numbers >> 8).astype(np.uint8)
        signs, stored = np.packbits(signed < 0, 1, "little"), fitted[..., 1].astype(np.uint8).reshape(len(signed), -1)
        if self.rules.has_parity:
            sevens = (signs.reshape(-1, 8, 4) & 127).astype("<u4") << np.arange(0, 28, 7, dtype="<u4")
            fields = [low, (sevens.sum(2, dtype="<u4") | stored.astype("<u4") << 28).view(np.uint8)]
        elif self.bits == 2:
            fields = [low, signs, merged(high, 2, 1), merged(stored, 4, 1)]
        else:
            fields = [low, merged(high, 1, 1), signs, merged(stored, 4, 1)]
        halves = fitted[:, :: 256 // self.kind.group, 2].astype(np.float16)
        return Quantized(self, np.concatenate(fields, 1).reshape(len(codes), -1), halves, None)
