"""The solver's inner loop for a format that proposes its scales in torch, on any device."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from qpipe.formats.step import step


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """It goes to the device once."""
    return torch.tensor(values, dtype=torch.float32, device=device)


@dataclass(frozen=True)
class Levels:
    """A weight is a scale times one of these: `steps` whole steps up from a lowest one, or the 16 of a rising table."""

    steps: int = 0
    table: tuple[float, ...] = ()

    def best(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, candidates: Tensor) -> Tensor:
        """`candidates` are [rows, count, any number], and start with the scale and the lowest level."""
        rows, count, _ = candidates.shape
        if count == 1:
            return candidates[:, 0]
        if weights.is_cpu:
            losses = self._on_cpu(weights, feedback, importance, candidates)[1]
        else:
            repeated = weights[:, None].expand(-1, count, -1).flatten(0, 1)
            losses = self.round(repeated, feedback, importance, candidates.flatten(0, 1))[1].view(rows, count)
        return candidates.take_along_dim(losses.argmin(1)[:, None, None], 1)[:, 0]

    def round(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each weight's level, and each row's loss."""
        if weights.is_cpu:
            return self._on_cpu(weights, feedback, importance, scales[:, None])
        from qpipe.kernels.solver_round import round_group

        table = constant(self.table, weights.device) if self.table else None
        return round_group(weights, feedback, importance, scales, steps=self.steps, table=table, signed=True)[::2]

    def _on_cpu(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses = torch.empty(candidates.shape[:2])
        levels = torch.empty(weights.shape if candidates.shape[1] == 1 else (0, 0))
        shares = torch.empty(0, 0) if feedback is None else feedback
        given = (own.contiguous().numpy() for own in (weights, shares, importance, *candidates[..., :2].unbind(2)))
        step(*given, self.steps, np.array(self.table, np.float32), losses.numpy(), levels.numpy())
        return levels, losses
