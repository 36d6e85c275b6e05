"""Solves the matrices that read one input. Trials on some of their rows, on held-back tokens, pick the settings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from qpipe.quantization.grid import Quantized
from qpipe.quantization.solver import conditions
from qpipe.quantization.solver.balance import channel_scales
from qpipe.quantization.solver.coders import coder_of
from qpipe.quantization.solver.coding import Schedule
from qpipe.quantization.solver.factor import coding_order, diagonal_factor, factorize
from qpipe.quantization.solver.matrix import Matrix
from qpipe.quantization.solver.moments import Moments, Seen, nothing_seen
from qpipe.quantization.solver.techniques import Techniques
from qpipe.quantization.solver.trials import Trial
from qpipe.quantization.solver.workers import Workers
from qpipe.support.files import Json

DAMPINGS = (0.05, 0.15, 0.5)
PLAIN_DAMPING = 0.1  # of the columns' weights where there is no feedback
_BALANCE_ROWS, _ROWS_A_TASK = 1024, 288


@dataclass(frozen=True)
class Fold:
    """Says that the inputs' channels can be rescaled where they are produced."""

    sources: Tensor  # for each input channel, the row that produces it
    storable: Callable[[Tensor], Tensor]  # a scale a row -> the nearest that the producer can be divided by


@dataclass
class Solution:
    weights: list[Quantized] = field(default_factory=list)
    facts: list[Json] = field(default_factory=list)
    scales: Tensor | None = None  # what each producing row has to be divided by


@dataclass(frozen=True)
class _Settings:
    damping: float | None  # None: no feedback
    scales: Tensor | None
    wins: list[bool]  # for each matrix, whether those beat plain rounding
    singular: bool


def solve(matrices: Sequence[Matrix], seen: Seen, fold: Fold | None, use: Techniques, workers: Workers) -> Solution:
    """The matrices share a grid. `seen` is used up: after the trials, the held-back tokens join the rest."""
    width, met = len(seen.fit.hessian), list[str]()
    if not (seen.tokens and seen.fit.is_usable and seen.held.is_usable):
        seen, fold, met = nothing_seen(width, workers.device), None, ["overflow" if seen.tokens else "unreached"]
        use = Techniques(feedback=False, correction=0, search=use.search, balance=False, weighting=False)
    group = coder_of(matrices[0].grid).group(width)
    order = coding_order(seen.fit.hessian.diagonal(), group)
    chosen = _choose(matrices, seen, order, fold if use.balance else None, use, workers)
    met += conditions.of_inputs(seen) + (["singular"] if chosen.singular else [])

    seen.fit.absorb(seen.held)
    channels = chosen.scales[fold.sources].to(workers.device) if fold and chosen.scales is not None else None
    simple = diagonal_factor(seen.fit.hessian, order, PLAIN_DAMPING)
    clever = factorize(seen.fit.hessian, order, chosen.damping, workers) if chosen.damping else None
    schedules = [Schedule(factor, group, channels) for factor in (simple, clever or simple)]
    solution = Solution(scales=chosen.scales)
    for matrix, wins in zip(matrices, chosen.wins, strict=True):
        fed_back = wins and clever is not None
        weight, error, own = _code(matrix, schedules[fed_back], seen.fit, use.search, workers)
        own += ["plainer_won"] if use.feedback and not fed_back and seen.held.hessian.diagonal().any() else []
        facts = {"damping": chosen.damping if fed_back else None, "balanced": channels is not None, "met": met + own}
        solution.weights.append(weight)
        solution.facts.append({"error": error, **facts})
    return solution


def _choose(
    matrices: Sequence[Matrix], seen: Seen, order: Tensor, fold: Fold | None, use: Techniques, workers: Workers
) -> _Settings:
    hessian, coder = seen.fit.hessian, coder_of(matrices[0].grid, scale=matrices[0].scale)
    group, trial = coder.group(len(hessian)), Trial(matrices, seen.fit, seen.held, coder)
    best, damping, singular = diagonal_factor(hessian, order, PLAIN_DAMPING), None, False
    errors = trial.rounding_errors()
    plain = lowest = trial.losses(errors)
    for candidate in DAMPINGS if use.feedback else ():
        factor = factorize(hessian, order, candidate, workers)
        singular |= candidate == DAMPINGS[0] and conditions.is_singular(hessian, factor, candidate)
        if factor and sum(found := trial.expected(factor, errors)) < sum(lowest):
            best, lowest, damping = factor, found, candidate
        elif damping:  # past the best one
            break
        del factor

    scales = channels = None
    if fold:
        samples = [matrix.rows(matrix.every(_BALANCE_ROWS)) for matrix in matrices]
        tried = fold.storable(channel_scales(samples, best.importance[order.argsort()], group, fold.sources))
        spread = tried[fold.sources].to(workers.device)
        errors = trial.rounding_errors(spread)
        if sum(trial.expected(best, errors)) < sum(lowest):
            scales, channels, plain = tried, spread, trial.losses(errors)
    coded = trial.coded(Schedule(best, group, channels)) if damping else plain
    return _Settings(damping, scales, [after < before for before, after in zip(plain, coded, strict=True)], singular)


def _code(
    matrix: Matrix, schedule: Schedule, moments: Moments, search: bool, workers: Workers
) -> tuple[Quantized, float, list[str]]:
    """The codes, their error's share of the outputs' size, and the conditions met."""
    coder = coder_of(matrix.grid, search, matrix.scale)

    def piece(rows: slice) -> tuple[Quantized, float, float, bool]:
        weights = matrix.rows(rows)
        coded = schedule.code(weights, matrix.pull(rows, weights, moments) if schedule.corrects else None, coder)
        size = (weights.square().sum(0).double() * moments.hessian.diagonal()).sum()
        return coder.pack(coded.codes, coded.fitted), coded.loss, float(size), conditions.has_constant_rows(weights)

    size = math.ceil(matrix.outputs / (2 * math.ceil(matrix.outputs / (2 * _ROWS_A_TASK))))  # an even number of pieces
    parts, losses, sizes, constant = zip(*workers.map(piece, workers.pieces(matrix.outputs, size)), strict=True)
    codes, scales = np.concatenate([part.codes for part in parts]), np.concatenate([part.scales for part in parts])
    zeros = None if parts[0].zeros is None else np.concatenate([part.zeros for part in parts])
    error = math.sqrt(sum(losses) / (sum(sizes) or math.inf))
    return Quantized(matrix.grid, codes, scales, zeros), error, ["constant_rows"] if any(constant) else []
