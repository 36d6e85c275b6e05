"""Adds up the sums of all the ranks. Any of them may have seen no token of a layer, or followed none."""

from dataclasses import replace

import torch

from qpipe.solver.hessians import Hessians, Statistics, nothing_seen
from qpipe.solver.ranks import Ranks


def unreached(width: int, device: torch.device) -> Statistics:
    return replace(nothing_seen(width, device), tokens=0)


def pooled(seen: Statistics, ranks: Ranks) -> Statistics:
    """Only the first rank's result is whole."""
    counts = ranks.gathered((seen.tokens, 0 if seen.fit.cross is None else len(seen.fit.cross)))
    tokens, targets = sum(own for own, _ in counts), max(own for _, own in counts)
    if ranks.count == 1 or not tokens:
        return seen

    def added(own: Hessians) -> Hessians:
        hessian, cross = own.hessian if seen.tokens else own.hessian.zero_(), own.cross
        ranks.add_up(hessian)
        if targets:
            ranks.add_up(cross := hessian.new_zeros(targets, len(hessian)) if cross is None else cross)
        return Hessians(hessian, cross)

    return Statistics(added(seen.fit), added(seen.held), tokens)
