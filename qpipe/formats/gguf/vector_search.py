"""Codes a group of columns by a codebook, eight at a time and the last eight first, with error feedback.

A run aims at the values that would leave it no loss. Its vectors are the nearest to those, by each column's own part of
the loss. Both functions take scales [rows, candidates], and give the codes and the values
[rows, candidates, columns] and the losses [rows, candidates].
"""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.formats.gguf.codebooks import RUN, vectors_of
from qpipe.support.vectors import FLOAT, INT, Code

_NEIGHBOURS = 32


@cache
def _columns(name: str, device: torch.device) -> Tensor:
    return torch.tensor(vectors_of(name).T.copy(), device=device)


def by_products(
    name: str, has_parity: bool, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For a GPU, where the distances to all the entries are one matrix product."""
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


@cache
def _neighbours(name: str) -> tuple[Array, Array, Array, int]:
    """A cell is a choice of level for each of a vector's places.

    Returns the level of each whole number, each cell's nearest entries, their vectors [cells, places, entries], and
    the number of levels.
    """
    vectors = vectors_of(name)
    levels, length = np.unique(vectors), vectors.shape[1]
    cells = levels[np.indices([len(levels)] * length).reshape(length, -1).T]
    distances = (np.square(vectors).sum(1) - 2 * cells @ vectors.T).astype(np.int16)  # whole numbers, so exact
    entries = np.ascontiguousarray(distances.argsort(1, kind="stable")[:, :_NEIGHBOURS], np.int16)
    nearest = np.abs(np.arange(64)[:, None] + 0.5 - levels).argmin(1).astype(np.uint64)
    return nearest, entries, np.ascontiguousarray(vectors[entries].swapaxes(1, 2), np.uint8), len(levels)


def on_cpu(
    name: str, has_parity: bool, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """It tries only the entries near the cell that a target lies in."""
    shares = torch.empty(0, 0) if feedback is None else feedback
    given = (own.contiguous().numpy() for own in (weights, shares, importance, scales))
    codes, values, losses = map(torch.from_numpy, _code(has_parity, *_neighbours(name), *given))
    return codes, values, losses


@Code.compiled
def _closest(
    code: Code, near: Any, cell: Any, wanted: Any, first: Any, costs: Any, start: Any, length: Any, found: Any
) -> None:
    """The low bits of a distance are given its neighbour's number, so that one minimum finds both."""
    floats, ints, small = (ir.VectorType(own, _NEIGHBOURS) for own in (FLOAT, INT, ir.IntType(8)))
    distances = code.variable(floats(0.0))
    with cgutils.for_range(code.builder, length) as loop:
        place = code.add(first, loop.index)
        levels = code.read(small, code.at(near, code.add(code.mul(cell, length), loop.index), _NEIGHBOURS))
        misses = code.fsub(code.uitofp(levels, floats), code.repeated(floats, code.at(wanted, place)))
        weighed = code.fmul(misses, code.repeated(floats, code.at(costs, code.add(start, place))))
        code.store(code.named(f"fmuladd.v{_NEIGHBOURS}f32", floats, weighed, misses, code.load(distances)), distances)
    keys = code.or_(
        code.and_(code.bitcast(code.load(distances), ints), ints(-_NEIGHBOURS)), ints(list(range(_NEIGHBOURS)))
    )
    code.store(code.and_(code.named(f"vector.reduce.smin.v{_NEIGHBOURS}i32", INT, keys), INT(_NEIGHBOURS - 1)), found)


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", "nnan", "ninf", "nsz"})
def _code(
    has_parity: bool,
    nearest: Array,
    entries: Array,
    near: Array,
    levels: int,
    weights: Array,
    feedback: Array,
    importance: Array,
    scales: Array,
) -> tuple[Array, Array, Array]:
    (rows, width), length, fed, costs = weights.shape, near.shape[1], feedback.size > 0, importance.copy()
    for column in range(width):
        for earlier in range(column - column % RUN, column if fed else 0):
            costs[column] += importance[earlier] * feedback[column, earlier] ** 2
    shape, one = (rows, scales.shape[1], width), np.float32(1)
    codes, values, losses = np.empty(shape, np.float32), np.empty(shape, np.float32), np.zeros_like(scales)
    carried, wanted, signs = np.empty_like(costs), np.empty(RUN, np.float32), np.empty(RUN, np.float32)
    found = np.zeros(1, np.uint32)
    for row in range(rows):
        for candidate in range(scales.shape[1]):
            scale, inverse, loss = scales[row, candidate], one / scales[row, candidate], np.float32(0)
            carried[:] = 0
            for done in range(width // RUN):
                start = max(width - RUN * (done + 1), 0)
                for at in range(RUN):
                    wanted[at] = carried[start + at]
                for back in range(RUN - 1 if fed else 0):
                    for earlier in range(RUN - 1 - back):
                        wanted[earlier] -= wanted[RUN - 1 - back] * feedback[start + RUN - 1 - back, start + earlier]
                for at in range(RUN):
                    own = (wanted[at] + weights[row, start + at]) * inverse
                    wanted[at], signs[at] = abs(own), -one if own < 0 else one
                parity, cheapest, least = one, 0, costs[start] * wanted[0]
                for at in range(RUN if has_parity else 0):
                    cost = costs[start + at] * wanted[at]
                    parity, cheapest, least = parity * signs[at], at if cost < least else cheapest, min(cost, least)
                signs[cheapest] *= parity
                wanted[cheapest] *= parity
                for part in range(RUN // length):
                    first, cell = np.uint64(part * length), np.uint64(0)
                    for place in range(np.uint64(length)):
                        whole = np.uint32(min(max(wanted[first + place], np.float32(0)), np.float32(63)))
                        cell = cell * np.uint64(levels) + nearest[whole]
                    _closest((near, cell, wanted, first, costs, start, length, found))
                    best = found[0]
                    for place in range(np.uint64(length)):
                        index, sign = np.uint64(start) + first + place, signs[first + place]
                        codes[row, candidate, index] = sign * np.float32(entries[cell, best] + 1)
                        values[row, candidate, index] = sign * np.float32(near[cell, place, best]) * scale
                for back in range(RUN):
                    at = start + RUN - 1 - back
                    error = weights[row, at] - values[row, candidate, at]
                    loss += importance[at] * (error + carried[at]) ** 2
                    for earlier in range(at if fed else 0):
                        carried[earlier] += error * feedback[at, earlier]
            losses[row, candidate] = loss
    return codes, values, losses
