"""The damped Hessian's Cholesky factor, in the order in which columns are rounded: last first.

With H = L Lᵀ, a row's error e costs |e L|², and entry j of e L depends only on the columns from j on. So each column
can make up for those rounded before it, and no inverse of H is needed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qpipe.solver.products import product
from qpipe.solver.workers import Workers, chunks

_TILE, _GPU_TILE = 128, 2048  # the library factorizes a tile, and products do the rest
_ROWS_A_TASK = 256


@dataclass(frozen=True)
class Factor:
    order: Tensor  # position -> the matrix's own column
    importance: Tensor  # by position: what a unit of error costs once later columns have made up for it
    lower: Tensor | None  # None: columns make up for nothing
    inverses: list[Tensor]  # of the diagonal tiles of `lower`

    @property
    def _tiles(self) -> list[slice]:
        return chunks(len(self.order), len(self.inverses[0]))

    def whiten(self, rows: Tensor) -> Tensor:
        """rows L⁻ᵀ, in place."""
        assert self.lower is not None
        for tile, inverse in zip(self._tiles, self.inverses, strict=True):
            before = slice(tile.start)
            rows[:, tile] = product(rows[:, tile] - product(rows[:, before], self.lower[tile, before].T), inverse.T)
        return rows

    def unwhiten(self, rows: Tensor) -> Tensor:
        """rows L⁻¹, in place."""
        assert self.lower is not None
        for tile, inverse in zip(self._tiles[::-1], self.inverses[::-1], strict=True):
            after = slice(tile.stop, None)
            rows[:, tile] = product(rows[:, tile] - product(rows[:, after], self.lower[after, tile]), inverse)
        return rows


def damped_diagonal(hessian: Tensor, damping: float) -> Tensor:
    """A share of each entry, and of the median one: a few huge channels make the mean useless."""
    diagonal = hessian.diagonal()
    live = diagonal[diagonal > 0]
    return diagonal * (1 + damping) + damping * (live.sort().values[len(live) // 2] if len(live) else 1.0)


def act_order(importance: Tensor, group: int, keeps_order: bool = False) -> Tensor:
    """The most important columns are rounded first, but a group's stay together: no target needs an index of groups."""
    ranked, inside = importance.view(-1, group).sort(dim=1, stable=True)
    groups = ranked[:, -1].argsort(stable=True)
    inside = inside.sort(dim=1).values if keeps_order else inside
    return (inside[groups] + groups[:, None] * group).flatten()


def diagonal_factor(hessian: Tensor, order: Tensor, damping: float) -> Factor:
    return Factor(order, damped_diagonal(hessian, damping)[order], None, [])


def invert_lower(tile: Tensor) -> Tensor:
    """Or a stack of tiles."""
    return torch.linalg.solve_triangular(tile, torch.eye(tile.shape[-1], device=tile.device), upper=False)


def factorize(hessian: Tensor, order: Tensor, damping: float, workers: Workers) -> Factor | None:
    """None if the damped Hessian is not positive definite in float32."""
    width, lower, inverses = len(order), torch.empty_like(hessian), list[Tensor]()

    def reorder(rows: slice) -> None:
        lower[rows, : rows.stop] = hessian.index_select(0, order[rows]).index_select(1, order[: rows.stop])
        lower[rows, rows.stop :] = 0

    def finish(tile: slice) -> bool:
        def reduced(rows: slice) -> Tensor:
            return lower[rows, tile] - product(lower[rows, : tile.start], lower[tile, : tile.start].T)

        def solve(rows: slice) -> None:
            lower[rows, tile] = product(reduced(rows), inverses[-1].T)

        corner, failed = torch.linalg.cholesky_ex(reduced(tile))
        if failed:
            return False
        lower[tile, tile], lower[tile, tile.stop :] = corner, 0
        inverses.append(invert_lower(corner))
        workers.map(solve, workers.pieces(width, _ROWS_A_TASK, tile.stop))
        return True

    workers.map(reorder, workers.pieces(width, _ROWS_A_TASK))
    lower.diagonal().copy_(damped_diagonal(hessian, damping)[order])
    if not all(finish(tile) for tile in chunks(width, _TILE if workers.pool else _GPU_TILE)):
        return None
    return Factor(order, lower.diagonal().square(), lower, inverses)
