"""Codes a group of columns by a codebook, eight at a time and the last eight first, with error feedback.

A run aims at the values that would leave it no loss. Its vectors are the nearest to those, by each column's own part of
the loss, among all the entries. Both functions take scales [rows, candidates], and give the codes and the values
[rows, candidates, columns] and the losses [rows, candidates].
"""

from functools import cache

import numba
import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.formats.gguf.codebooks import RUN, vectors_of

_NUMBER = np.int32(1023)  # the low bits of a distance hold its entry, so that one minimum finds both


@cache
def _columns(name: str, device: torch.device) -> Tensor:
    return torch.tensor(vectors_of(name).T.copy(), device=device)


def by_products(
    name: str, has_parity: bool, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For a GPU, where the distances are one matrix product."""
    book, width, scale = _columns(name, weights.device), weights.shape[1], scales[..., None]
    shares = torch.eye(width, device=weights.device) + (0 if feedback is None else feedback)
    own = weights[:, None].expand(-1, scales.shape[1], -1)
    codes, errors = torch.empty_like(own), torch.zeros_like(own)
    for run in (slice(start, start + RUN) for start in range(width - RUN, -1, -RUN)):
        corner, carried = shares[run, run], errors @ shares[:, run]
        wanted = (own[..., run] + torch.linalg.solve_triangular(corner, carried, upper=False, left=False)) / scale
        costs, signs = corner.square() @ importance[run], torch.where(wanted < 0, -1.0, 1.0)
        if has_parity:
            signs.scatter_reduce_(
                2, (costs * wanted.abs()).argmin(2, keepdim=True), signs.prod(2, keepdim=True), "prod"
            )
        pulls, costs = (2 * costs * wanted * signs).unflatten(2, (-1, len(book))), costs.view(-1, len(book))
        entries = (costs @ book.square() - pulls @ book).argmin(3)
        codes[..., run] = signs * (entries + 1)[..., None].expand_as(pulls).flatten(2)
        errors[..., run] = own[..., run] - book.T[entries].flatten(2) * signs * scale
    return codes, own - errors, (errors @ shares).square() @ importance


def on_cpu(
    name: str, has_parity: bool, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    shares = torch.empty(0, 0) if feedback is None else feedback
    given = (own.contiguous().numpy() for own in (_columns(name, weights.device), weights, shares, importance, scales))
    codes, values, losses = map(torch.from_numpy, _code(has_parity, *given))
    return codes, values, losses


@numba.njit(nogil=True, cache=True, fastmath={"contract", "nnan", "ninf", "nsz"})
def _nearest(book: Array, sizes: Array, pulls: Array, own: np.float32) -> int:
    """An entry's distance is its weighted size, less its product with `pulls`, plus the target's `own` size."""
    a, b, c, d, best = pulls[0], pulls[1], pulls[2], pulls[3], np.int32(2**31 - 1)
    if len(book) == 4:
        for at in range(len(sizes)):
            distance = sizes[at] + own - a * book[0, at] - b * book[1, at] - c * book[2, at] - d * book[3, at]
            best = min(best, np.int32(np.float32(distance).view(np.int32) & ~_NUMBER | at))
        return int(best & _NUMBER)
    e, f, g, h = pulls[4], pulls[5], pulls[6], pulls[7]
    for at in range(len(sizes)):
        distance = sizes[at] + own - a * book[0, at] - b * book[1, at] - c * book[2, at] - d * book[3, at]
        distance = distance - e * book[4, at] - f * book[5, at] - g * book[6, at] - h * book[7, at]
        best = min(best, np.int32(np.float32(distance).view(np.int32) & ~_NUMBER | at))
    return int(best & _NUMBER)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _code(
    has_parity: bool, book: Array, weights: Array, feedback: Array, importance: Array, scales: Array
) -> tuple[Array, Array, Array]:
    (rows, width), (length, entries), fed = weights.shape, book.shape, feedback.size > 0
    costs, sizes = importance.copy(), np.zeros((width // length, entries), np.float32)
    for column in range(width):
        for earlier in range(column - column % RUN, column if fed else 0):
            costs[column] += importance[earlier] * feedback[column, earlier] ** 2
        for at in range(entries):
            sizes[column // length, at] += costs[column] * book[column % length, at] ** 2
    codes, values = (
        np.empty((rows, scales.shape[1], width), np.float32),
        np.empty((rows, scales.shape[1], width), np.float32),
    )
    losses, carried = np.zeros_like(scales), np.empty(width, np.float32)
    wanted, signs, pulls = np.empty(RUN, np.float32), np.empty(RUN, np.float32), np.empty(length, np.float32)
    for row in range(rows):
        for candidate in range(scales.shape[1]):
            scale, carried[:] = scales[row, candidate], 0
            for start in range(width - RUN, -1, -RUN):
                for at in range(RUN):
                    wanted[at] = carried[start + at]
                for at in range(RUN - 1, 0, -1) if fed else range(0, 0, -1):
                    for earlier in range(at):
                        wanted[earlier] -= wanted[at] * feedback[start + at, start + earlier]
                parity, cheapest, least = np.float32(1), 0, np.inf
                for at in range(RUN):
                    wanted[at] = (wanted[at] + weights[row, start + at]) / scale
                    signs[at] = -1 if wanted[at] < 0 else 1
                    parity *= signs[at]
                    if (cost := costs[start + at] * abs(wanted[at])) < least:
                        cheapest, least = at, cost
                signs[cheapest] *= parity if has_parity else 1
                for first in range(0, RUN, length):
                    own = np.float32(0)
                    for at in range(length):
                        pulls[at] = 2 * costs[start + first + at] * wanted[first + at] * signs[first + at]
                        own += costs[start + first + at] * wanted[first + at] ** 2
                    entry = _nearest(book, sizes[(start + first) // length], pulls, own)
                    for at in range(length):
                        codes[row, candidate, start + first + at] = signs[first + at] * (entry + 1)
                        values[row, candidate, start + first + at] = signs[first + at] * book[at, entry] * scale
                for column in range(start + RUN - 1, start - 1, -1):
                    error = weights[row, column] - values[row, candidate, column]
                    losses[row, candidate] += importance[column] * (error + carried[column]) ** 2
                    for earlier in range(column if fed else 0):
                        carried[earlier] += error * feedback[column, earlier]
    return codes, values, losses
