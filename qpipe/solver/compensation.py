"""Rounds a matrix group by group, each group making up for the errors of those before it (GPTQ, Frantar 2022).

A new `Format` needs nothing here.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qpipe.formats import Format
from qpipe.solver.cholesky import Factor, invert_lower
from qpipe.solver.products import product
from qpipe.solver.workers import chunks

WIDEST_SEARCH = 128  # a wider group's scale is chosen before its feedback is known
_SPAN = 64
_BATCH = 512  # columns that take the earlier ones' errors in one product: a span alone is too narrow to be fast


@dataclass(frozen=True)
class Solved:
    """In the matrix's own column order."""

    codes: Tensor
    scales: Tensor
    values: Tensor  # with the channel scales undone
    loss: float


@dataclass(frozen=True)
class _Span:
    columns: slice
    importance: Tensor
    feedback: Tensor | None = None
    inverse: Tensor | None = None  # from the loss's own coordinates to the span's scaled weights


class Schedule:
    """A factor cut into the spans that are rounded at once. Column j is stored multiplied by `channels[j]`."""

    def __init__(self, factor: Factor, group: int, channels: Tensor | None = None) -> None:
        self._factor, self._group, self._places = factor, group, factor.order.argsort()
        self._channels = torch.ones_like(factor.importance) if channels is None else channels[factor.order]
        self._importance = factor.importance / self._channels.square()
        self._importance_unit = float(self._importance.max())  # keeps the losses of huge inputs inside float32
        self._importance /= self._importance_unit
        size = group if group <= WIDEST_SEARCH else _SPAN
        wholes = chunks(len(factor.order), group)[::-1]
        cut = {whole.start: chunks(whole.stop, size, whole.start)[::-1] for whole in wholes}
        spans = self._spans([columns for own in cut.values() for columns in own])
        self._groups = {start: [spans[columns.start] for columns in own] for start, own in cut.items()}

    @property
    def corrects(self) -> bool:
        return self._factor.lower is not None

    def _spans(self, every: list[slice]) -> dict[int, _Span]:
        """By their first columns. Those of one length are prepared at once."""
        if (lower := self._factor.lower) is None:
            return {own.start: _Span(own, self._importance[own]) for own in every}
        found = {}
        for length in {own.stop - own.start for own in every}:
            alike = [own for own in every if own.stop - own.start == length]
            places = (torch.tensor([own.start for own in alike])[:, None] + torch.arange(length)).to(lower.device)
            corners = lower[places[:, :, None], places[:, None]] / self._channels[places, None]
            feedback = (corners / corners.diagonal(0, 1, 2)[:, None]).tril(-1)
            for own, *matrices in zip(alike, feedback, invert_lower(corners), strict=True):
                found[own.start] = _Span(own, self._importance[own], *matrices)
        return found

    def corrected(self, weights: Tensor, drift: Tensor | None) -> Tensor:
        """The float weights with the least loss. Rounding them is the same as rounding `weights` with that drift."""
        if drift is None:
            return weights
        shift = self._factor.whiten(drift.index_select(1, self._factor.order))
        return weights + self._factor.unwhiten(shift).index_select(1, self._places)

    def quantize(self, weights: Tensor, drift: Tensor | None, fmt: Format, search: bool, amax: float) -> Solved:
        """`drift` is (T - Y Wᵀ)ᵀ Y: where the weights should move to make up for earlier layers' errors."""
        order, lower = self._factor.order, self._factor.lower
        shared = fmt.shared(weights * self._channels[self._places], amax)[:, order[:: self._group] // self._group]
        weights = weights.index_select(1, order)
        shift = None if drift is None or lower is None else self._factor.whiten(drift.index_select(1, order))
        codes, errors, fits, loss = torch.empty_like(weights), torch.empty_like(weights), [], weights.new_zeros(())
        batch = slice(len(order), len(order))
        for start, spans in self._groups.items():
            own = shared[:, start // self._group]
            if len(spans) > 1:
                whole = slice(start, start + self._group)
                fits.append(
                    fmt.fit(weights[:, whole] * self._channels[whole], None, self._importance[whole], own, search)
                )
            for span in spans:
                columns = span.columns
                wanted = weights[:, columns] * self._channels[columns]
                if lower is not None and span.inverse is not None:
                    if columns.start < batch.start:
                        batch = slice(max(columns.stop - _BATCH, 0), columns.stop)
                        from_earlier = product(errors[:, batch.stop :], lower[batch.stop :, batch])
                        from_earlier += 0 if shift is None else shift[:, batch]
                    done = slice(columns.stop, batch.stop)
                    owed = product(errors[:, done], lower[done, columns])
                    owed += from_earlier[:, columns.start - batch.start : columns.stop - batch.start]
                    wanted += product(owed, span.inverse)
                if len(spans) == 1:
                    fits.append(fmt.fit(wanted, span.feedback, span.importance, own, search))
                codes[:, columns], values, losses = fmt.round(wanted, span.feedback, span.importance, fits[-1])
                errors[:, columns] = weights[:, columns] - values / self._channels[columns]
                loss += losses.sum()
        scales = torch.stack(fits[::-1], 1)[:, self._places[:: self._group] // self._group]
        codes, values = (tensor.index_select(1, self._places) for tensor in (codes, weights - errors))
        return Solved(codes, scales, values, float(loss) * self._importance_unit)
