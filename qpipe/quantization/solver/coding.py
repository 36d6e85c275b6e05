"""Codes a matrix's rows group by group, each group making up for the errors of those before it.

The grid is behind `Coder`: a new kind of grid needs one of those, and nothing else here.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from qpipe.quantization.grid import Quantized
from qpipe.quantization.solver.factor import Factor, invert_lower
from qpipe.quantization.solver.workers import cuts, product

WIDEST_SEARCH = 128  # a wider group's scale is chosen before its feedback is known
_SPAN = 64


class Coder(Protocol):
    """`feedback[k, j]` is the share of column k's error that column j < k takes on; `importance` weighs the columns."""

    def group(self, inputs: int) -> int:
        """How many columns share the parameters that `fit` chooses."""

    def frame(self, weights: Tensor) -> Tensor:
        """What several groups share, and so is fixed before any is coded: [rows, groups, any number]."""

    def fit(self, weights: Tensor, feedback: Tensor | None, importance: Tensor, frame: Tensor) -> Tensor:
        """A group's parameters, [rows, any number]."""

    def code(
        self, weights: Tensor, feedback: Tensor | None, importance: Tensor, fitted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For some columns of a group: their codes, the values that those stand for, and each row's loss."""

    def pack(self, codes: Tensor, fitted: Tensor) -> Quantized:
        """From [rows, inputs] and [rows, groups, any number]."""


@dataclass(frozen=True)
class Coded:
    """In the matrix's own column order."""

    codes: Tensor
    fitted: Tensor
    values: Tensor  # with the channel scales undone
    loss: float


@dataclass(frozen=True)
class _Span:
    columns: slice
    importance: Tensor
    feedback: Tensor | None = None
    inverse: Tensor | None = None  # from the loss's own coordinates to the span's scaled weights


class Schedule:
    """A factor cut into the spans that are coded at once. Column j is stored multiplied by `channels[j]`."""

    def __init__(self, factor: Factor, group: int, channels: Tensor | None = None) -> None:
        self._factor, self._group, self._places = factor, group, factor.order.argsort()
        self._channels = torch.ones_like(factor.importance) if channels is None else channels[factor.order]
        self._importance = factor.importance / self._channels.square()
        self._importance_unit = float(self._importance.max())  # keeps the losses of huge inputs inside float32
        self._importance /= self._importance_unit
        size = group if group <= WIDEST_SEARCH else _SPAN
        self._groups = {
            whole.start: [self._span(columns) for columns in cuts(whole.stop, size, whole.start)][::-1]
            for whole in cuts(len(factor.order), group)[::-1]
        }

    @property
    def corrects(self) -> bool:
        return self._factor.lower is not None

    def _span(self, columns: slice) -> _Span:
        if self._factor.lower is None:
            return _Span(columns, self._importance[columns])
        corner = self._factor.lower[columns, columns] / self._channels[columns, None]
        return _Span(columns, self._importance[columns], (corner / corner.diagonal()).tril(-1), invert_lower(corner))

    def code(self, weights: Tensor, pull: Tensor | None, coder: Coder) -> Coded:
        """`pull` is (T - Y Wᵀ)ᵀ Y: where the weights should move to make up for earlier layers' errors."""
        order, lower = self._factor.order, self._factor.lower
        frames = coder.frame(weights * self._channels[self._places])[:, order[:: self._group] // self._group]
        weights = weights.index_select(1, order)
        shift = None if pull is None or lower is None else self._factor.whiten(pull.index_select(1, order))
        codes, errors, fits, loss = torch.empty_like(weights), torch.empty_like(weights), [], weights.new_zeros(())
        for start, spans in self._groups.items():
            frame = frames[:, start // self._group]
            if len(spans) > 1:
                whole = slice(start, start + self._group)
                fits.append(coder.fit(weights[:, whole] * self._channels[whole], None, self._importance[whole], frame))
            for span in spans:
                columns, done = span.columns, slice(span.columns.stop, None)
                wanted = weights[:, columns] * self._channels[columns]
                if lower is not None and span.inverse is not None:
                    owed = product(errors[:, done], lower[done, columns])
                    wanted += product(owed if shift is None else owed + shift[:, columns], span.inverse)
                if len(spans) == 1:
                    fits.append(coder.fit(wanted, span.feedback, span.importance, frame))
                codes[:, columns], values, losses = coder.code(wanted, span.feedback, span.importance, fits[-1])
                errors[:, columns] = weights[:, columns] - values / self._channels[columns]
                loss += losses.sum()
        fitted = torch.stack(fits[::-1], 1)[:, self._places[:: self._group] // self._group]
        codes, values = (tensor.index_select(1, self._places) for tensor in (codes, weights - errors))
        return Coded(codes, fitted, values, float(loss) * self._importance_unit)
