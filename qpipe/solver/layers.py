"""Solves the matrices that read one input. Trials on some of their rows, on held-out tokens, pick the settings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from qpipe.formats import Quantized
from qpipe.solver import conditions
from qpipe.solver.cholesky import Factor, act_order, diagonal_factor, factorize
from qpipe.solver.compensation import Schedule
from qpipe.solver.hessians import Statistics, nothing_seen
from qpipe.solver.matrix import Matrix
from qpipe.solver.rounding import round_matrix
from qpipe.solver.scaling import channel_scales
from qpipe.solver.techniques import Techniques
from qpipe.solver.trials import Trial
from qpipe.solver.workers import Workers
from qpipe.support.files import Json

DAMPINGS = (0.05, 0.15, 0.5, 1.5)
_STILL_FALLING = 0.85  # the last damping is tried if the one before it took the loss below this share
PLAIN_DAMPING = 0.1  # of the columns' weights where there is no error compensation
_SCALING_ROWS = 1024


@dataclass(frozen=True)
class Scalable:
    """Says that the inputs' channels can be rescaled where they are produced."""

    sources: Tensor  # for each input channel, the row that produces it
    storable: Callable[[Tensor], Tensor]  # a scale a row -> the nearest that the producer can be divided by


@dataclass
class Solution:
    weights: list[Quantized] = field(default_factory=list)
    facts: list[Json] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)  # on a GPU: the weights, with the channel scales undone
    scales: Tensor | None = None  # what each producing row has to be divided by


@dataclass(frozen=True)
class _Settings:
    damping: float | None  # None: no error compensation
    scales: Tensor | None
    wins: list[bool]  # for each matrix, whether those beat plain rounding
    singular: bool
    factor: Factor | None  # without the held-out tokens; kept only if it is the final one


def solve(
    matrices: Sequence[Matrix], seen: Statistics, fold: Scalable | None, use: Techniques, workers: Workers
) -> Solution:
    """The matrices share a format. `seen` is used up: after any trials, the held-out tokens join the rest."""
    width, met = len(seen.fit.hessian), list[str]()
    if not (seen.tokens and seen.fit.is_usable and seen.held.is_usable):
        seen, fold, met = nothing_seen(width, workers.device), None, ["overflow" if seen.tokens else "unreached"]
        use = Techniques(feedback=False, correction=0, search=use.search, balance=False, weighting=False)
    workers.set_aside(seen.held.hessian, seen.held.cross)
    group = matrices[0].format.group(width)
    order = act_order(seen.fit.hessian.diagonal(), group, matrices[0].format.keeps_order)
    chosen = _choose(matrices, seen, order, fold if use.balance else None, use, workers)
    met += conditions.of_inputs(seen) + (["singular"] if chosen.singular else [])

    clever, is_tried = chosen.factor, bool(seen.held.hessian.diagonal().any())
    if use.trials:
        seen.fit.absorb(seen.held)
        clever = factorize(seen.fit.hessian, order, chosen.damping, workers) if chosen.damping else None
    channels = chosen.scales[fold.sources].to(workers.device) if fold and chosen.scales is not None else None
    simple = diagonal_factor(seen.fit.hessian, order, PLAIN_DAMPING)
    schedules = [Schedule(factor, group, channels) for factor in (simple, clever or simple)]
    solution = Solution(scales=chosen.scales)
    for matrix, wins in zip(matrices, chosen.wins, strict=True):
        compensated = wins and clever is not None
        outcome = round_matrix(matrix, schedules[compensated], seen.fit, use.search, workers)
        own = ["constant_rows"] if outcome.has_constant_rows else []
        own += ["plainer_won"] if use.feedback and not compensated and is_tried else []
        facts = {"damping": chosen.damping if compensated else None, "balanced": channels is not None, "met": met + own}
        solution.weights.append(outcome.weight)
        solution.values += [] if outcome.values is None else [outcome.values]
        solution.facts.append({"error": outcome.error, **facts})
    return solution


def _choose(
    matrices: Sequence[Matrix],
    seen: Statistics,
    order: Tensor,
    fold: Scalable | None,
    use: Techniques,
    workers: Workers,
) -> _Settings:
    hessian = seen.fit.hessian
    group, trial = matrices[0].format.group(len(hessian)), Trial(matrices, seen.fit, seen.held)
    best, damping, singular = diagonal_factor(hessian, order, PLAIN_DAMPING), None, False
    errors = trial.rounding_errors()
    plain = lowest = trial.losses(errors)
    dampings = DAMPINGS if use.trials else DAMPINGS[1:2] if seen.tokens >= 4 * len(hessian) else DAMPINGS[2:3]
    losses = list[float]()
    for candidate in dampings if use.feedback else ():
        if len(losses) == 3 and not losses[2] < _STILL_FALLING * losses[1]:
            break
        workers.set_aside(best.lower)
        factor = factorize(hessian, order, candidate, workers)
        singular |= candidate == dampings[0] and conditions.is_singular(hessian, factor, candidate)
        losses.append(sum(found := trial.expected(factor, errors)) if factor else math.inf)
        if factor and losses[-1] < sum(lowest):
            best, lowest, damping = factor, found, candidate
        elif damping:  # past the best one
            break
        del factor

    scales = channels = None
    if fold:
        samples = [matrix.rows(matrix.every(_SCALING_ROWS)) for matrix in matrices]
        tried = fold.storable(channel_scales(samples, best.importance[order.argsort()], group, fold.sources))
        spread = tried[fold.sources].to(workers.device)
        errors = trial.rounding_errors(spread)
        if sum(trial.expected(best, errors)) < sum(lowest):
            scales, channels, plain = tried, spread, trial.losses(errors)
    found = trial.compensated(Schedule(best, group, channels)) if damping else plain
    wins = [after < before for before, after in zip(plain, found, strict=True)]
    return _Settings(damping, scales, wins, singular, best if damping and not use.trials else None)
