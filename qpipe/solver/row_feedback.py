"""Error compensation between a matrix's rows (YAQA, Tseng 2025).

With G the Hessian of the model's KL in a layer's outputs, and H that of its inputs, an error E costs tr(G E H Eᵀ).
So rows can make up for those rounded before them as columns do, through G's Cholesky factor. G is known in tiles along
its diagonal, and a step takes some rows of each tile at once.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from qpipe.solver.cholesky import damped_diagonal
from qpipe.solver.products import product
from qpipe.solver.workers import Workers, chunks

STEPS, DAMPING = 8, 0.2


class RowSchedule:
    def __init__(self, tiles: Tensor, workers: Workers) -> None:
        self._workers, self._size = workers, tiles.shape[1]
        self._orders, self._lowers = zip(*workers.map(_factorized, tiles), strict=True)

    def steps(self, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Some rows' numbers and what they should be. The caller overwrites the latter with what they became."""
        orders = torch.stack([own + at * self._size for at, own in enumerate(self._orders)])
        errors = targets.new_empty(*orders.shape, targets.shape[1])
        for places in chunks(self._size, math.ceil(self._size / STEPS))[::-1]:

            def owed(tile: int, places: slice = places) -> Tensor:
                lower, done = self._lowers[tile], slice(places.stop, None)
                shares = torch.linalg.solve_triangular(lower[places, places].T, lower[done, places].T, upper=True)
                return product(shares, errors[tile, done])

            rows = orders[:, places].flatten()
            wanted = torch.cat(self._workers.map(owed, range(len(orders)))).add_(targets[rows])
            yield rows, wanted
            errors[:, places] = (targets[rows] - wanted).view(len(orders), -1, targets.shape[1])


def _factorized(tile: Tensor) -> tuple[Tensor, Tensor]:
    """The most sensitive rows come last, and are rounded first. A tile that is not finite gives no feedback."""
    order = tile.diagonal().argsort(stable=True)
    damped = tile.clone()
    damped.diagonal().copy_(damped_diagonal(tile, DAMPING))
    lower, failed = torch.linalg.cholesky_ex(damped[order][:, order])
    return order, lower if not failed and lower.isfinite().all() else torch.eye(len(tile), device=tile.device)
