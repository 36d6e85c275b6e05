"""Rounds one matrix by a schedule, with its rows shared among the workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.formats import Quantized
from qpipe.formats.chunked import joined
from qpipe.solver import conditions
from qpipe.solver.compensation import Schedule
from qpipe.solver.hessians import Hessians
from qpipe.solver.matrix import Matrix
from qpipe.solver.row_feedback import RowSchedule
from qpipe.solver.workers import Workers

_ROWS_A_TASK = 288


@dataclass(frozen=True)
class Outcome:
    weight: Quantized
    values: Tensor | None  # with the channel scales undone; only on a GPU
    loss: float
    size: float  # of the outputs, squared
    has_constant_rows: bool

    @property
    def error(self) -> float:
        return math.sqrt(self.loss / (self.size or math.inf))


def round_matrix(matrix: Matrix, schedule: Schedule, hessians: Hessians, search: bool, workers: Workers) -> Outcome:
    def pieces(rows: int) -> list[slice]:
        return workers.pieces(rows, math.ceil(rows / (2 * math.ceil(rows / (2 * _ROWS_A_TASK)))))  # an even number

    def read(rows: slice) -> tuple[Tensor, Tensor | None]:
        weights = matrix.rows(rows)
        return weights, matrix.drift(rows, weights, hessians) if schedule.corrects else None

    def rounded(weights: Tensor, drift: Tensor | None = None, in_place: bool = False) -> Outcome:
        solved = schedule.quantize(weights, drift, matrix.format, search, matrix.amax)
        size = float((weights.square().sum(0).double() * hessians.hessian.diagonal()).sum())
        values, constant = None if workers.pool else solved.values, conditions.has_constant_rows(weights)
        if in_place:
            weights.copy_(solved.values)
        return Outcome(matrix.format.pack(solved.codes, solved.scales), values, solved.loss, size, constant)

    if matrix.guide is None or not schedule.corrects:
        return _joined(workers.map(lambda rows: rounded(*read(rows)), pieces(matrix.outputs)))
    targets = torch.cat(workers.map(lambda rows: schedule.corrected(*read(rows)), pieces(matrix.outputs)))
    found, order = list[Outcome](), list[Tensor]()
    for rows, wanted in RowSchedule(matrix.guide, workers).steps(targets):
        found += workers.map(lambda own: rounded(own, in_place=True), [wanted[own] for own in pieces(len(rows))])
        order.append(rows)
    constant = conditions.has_constant_rows(matrix.rows(slice(None)))
    return replace(_joined(found, torch.cat(order).argsort().cpu().numpy()), has_constant_rows=constant)


def _joined(parts: Sequence[Outcome], rows: Array | slice = slice(None)) -> Outcome:
    return Outcome(
        joined([own.weight for own in parts], rows),
        None if parts[0].values is None else torch.cat([own.values for own in parts if own.values is not None])[rows],
        sum(own.loss for own in parts),
        sum(own.size for own in parts),
        any(own.has_constant_rows for own in parts),
    )
