"""Mixed precision to a size: the choice of grids with the least expected loss that fits."""

import math
from dataclasses import dataclass

import numpy as np

from qpipe.arch.spec import ModelSpec, Module
from qpipe.quantization.grid import Grid

_CELLS = 2**16  # that the spare bytes are counted in


@dataclass(frozen=True)
class Budget:
    size: int  # bytes for the matrices in `choices`
    choices: dict[str, tuple[Grid, ...]]


def fused_sets(spec: ModelSpec) -> list[list[Module]]:
    """Every matrix once. Runtimes fuse those that read one input if their grids are equal, so they choose together."""
    sets: dict[tuple[int, str], list[Module]] = {}
    for index in range(spec.num_layers):
        for roles in spec.input_sets(index):  # all the experts of a block are stored alike
            modules = [spec.block(index)[role] for role in roles]
            sets.setdefault((index, modules[0].kind), []).extend(modules)
    return [[spec.embedding], *sets.values(), *([] if spec.tied else [[spec.head]])]


def spend(spec: ModelSpec, budget: Budget, losses: dict[str, dict[Grid, float]]) -> dict[str, Grid]:
    """A knapsack with one choice from each set, solved by dynamic programming."""
    sets = [kept for fused in fused_sets(spec) if (kept := [m for m in fused if m.name in budget.choices])]
    sizes = [{grid: sum(grid.size(m.shape) for m in own) for grid in budget.choices[own[0].name]} for own in sets]
    if sum(max(own.values()) for own in sizes) <= budget.size:
        return {m.name: max(own, key=own.__getitem__) for fused, own in zip(sets, sizes, strict=True) for m in fused}
    spare = budget.size - sum(min(own.values()) for own in sizes)
    cell = max(1, math.ceil(spare / _CELLS))
    costs = [{grid: math.ceil((size - min(own.values())) / cell) for grid, size in own.items()} for own in sizes]
    least, picks = np.zeros(spare // cell + 1), []  # by the cells allowed: the least loss of the sets so far
    for fused, own in zip(sets, costs, strict=True):
        totals = np.full((len(own), len(least)), np.inf)
        for total, (grid, cells) in zip(totals, own.items(), strict=True):
            total[cells:] = least[: max(0, len(least) - cells)] + sum(losses[m.name][grid] for m in fused)
        least = totals.min(0)
        picks.append(totals.argmin(0).astype(np.uint8))
    left, chosen = len(least) - 1, dict[str, Grid]()
    for fused, own, pick in reversed(list(zip(sets, costs, picks, strict=True))):
        grid = list(own)[pick[left]]
        chosen |= {module.name: grid for module in fused}
        left -= own[grid]
    return chosen
