"""The sums over calibration tokens that a layer is solved from."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qpipe.solver.products import product
from qpipe.solver.workers import Workers, chunks

_TOKENS_A_CHUNK, _TOKENS_A_TASK, _ROWS_A_TASK = 2048, 256, 288
_LARGEST = 1e30  # leaves room in float32 for the products with weights
HELD_OUT = 8  # one token in this many

Sample = Callable[[slice], tuple[Tensor, Tensor | None]]  # some tokens -> their inputs, and what is to be made up for


@dataclass(frozen=True)
class Hessians:
    """With Y the inputs that the quantized model gives a layer, and D what it has to make up for."""

    hessian: Tensor  # YᵀY
    cross: Tensor | None  # DᵀY

    @property
    def is_usable(self) -> bool:
        ends = [self.hessian.diagonal().max(), *(() if self.cross is None else self.cross.aminmax())]
        return all(abs(float(end)) < _LARGEST for end in ends)

    def absorb(self, other: "Hessians") -> None:
        self.hessian.add_(other.hessian)
        if self.cross is not None and other.cross is not None:
            self.cross.add_(other.cross)


@dataclass(frozen=True)
class Statistics:
    fit: Hessians
    held: Hessians  # of the held-out tokens
    tokens: float

    def copy(self) -> "Statistics":
        cross = None if self.fit.cross is None else self.fit.cross.clone()
        return Statistics(Hessians(self.fit.hessian.clone(), cross), self.held, self.tokens)


def nothing_seen(width: int, device: torch.device) -> Statistics:
    """For a matrix whose errors count alike in every column."""
    fit, held = (Hessians(torch.eye(width, device=device), None) for _ in range(2))
    return Statistics(fit, held, math.inf)


def measure(sample: Sample, tokens: int, followed: int, workers: Workers, weight: Tensor | None = None) -> Statistics:
    """The first `followed` tokens have a target. With `weight`, D = target - Y weightᵀ.

    The first of those are held out, and so are the first of the rest.
    """
    split = followed or tokens
    first, second = split // HELD_OUT, split + (tokens - split) // HELD_OUT
    held, fit = sums(sample, 0, first, workers), sums(sample, first, split, workers)
    for hessians, rest in ((held, (split, second)), (fit, (second, tokens))):
        if weight is not None:
            _subtract_outputs(hessians, weight, workers)
        if split < tokens:
            sums(sample, *rest, workers, hessians.hessian)
        if hessians.cross is not None:  # scaling it up in full would scale up its noise too
            hessians.cross.mul_(math.sqrt(tokens / split))
    return Statistics(fit, held, tokens)


def _subtract_outputs(hessians: Hessians, weight: Tensor, workers: Workers) -> None:
    def subtract(rows: slice) -> None:
        if hessians.cross is not None:
            hessians.cross[rows] -= product(weight[rows], hessians.hessian)

    workers.map(subtract, workers.pieces(len(weight), _ROWS_A_TASK))


def sums(sample: Sample, start: int, stop: int, workers: Workers, onto: Tensor | None = None) -> Hessians:
    """Over some tokens. `onto` is a Hessian to add to."""
    first, first_target = sample(slice(start, start + 1))
    width, size = first.shape[1], min(_TOKENS_A_CHUNK, stop - start)
    inputs, hessian = first.new_empty(size, width), first.new_zeros(width, width) if onto is None else onto
    targets = first.new_empty(size, 0 if first_target is None else first_target.shape[1])
    cross = first.new_zeros(targets.shape[1], width)
    # Only the lower triangle is summed, in stripes: the longest first, so that the threads end together.
    stripes = workers.pieces(width, 96 if width < 1024 else 128 if width < 4096 else 256)[::-1]

    def add(chunk: slice) -> None:
        def gather(rows: slice) -> None:
            own, target = sample(slice(chunk.start + rows.start, chunk.start + rows.stop))
            inputs[rows] = own
            if target is not None:
                targets[rows] = target

        def multiply(stripe: slice) -> None:
            own = inputs[:count, stripe]
            hessian[stripe, : stripe.stop] += product(own.T, inputs[:count, : stripe.stop])
            if len(cross):
                cross[:, stripe] += product(targets[:count].T, own)

        count = chunk.stop - chunk.start
        workers.map(gather, workers.pieces(count, _TOKENS_A_TASK))
        workers.map(multiply, stripes)

    def mirror(stripe: slice) -> None:
        hessian[: stripe.start, stripe] = hessian[stripe, : stripe.start].T

    for chunk in chunks(stop, _TOKENS_A_CHUNK, start):
        add(chunk)
    workers.map(mirror, stripes)
    return Hessians(hessian, None if first_target is None else cross)
