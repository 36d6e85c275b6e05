"""The sums over calibration tokens that a layer is solved from."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qpipe.solver import int16
from qpipe.solver.int16_loops import RUN
from qpipe.solver.products import exact_product, gains_by_integers, linear
from qpipe.solver.workers import Workers, chunks

_TOKENS_A_CHUNK, _TOKENS_A_TASK, _ROWS_A_TASK = 2048, 256, 288
_GPU_STRIPE, _GPU_VALUES_A_CHUNK = 2048, 2**27
_NARROWEST_IN_INTEGERS = 256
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
    held, fit = (
        _shortfalls(sample, *own, workers, weight if followed else None) for own in ((0, first), (first, split))
    )
    for hessians, rest in ((held, (split, second)), (fit, (second, tokens))):
        if split < tokens:
            sums(sample, *rest, workers, hessians.hessian)
        if hessians.cross is not None:  # scaling it up in full would scale up its noise too
            hessians.cross.mul_(math.sqrt(tokens / split))
    return Statistics(fit, held, tokens)


def _shortfalls(sample: Sample, start: int, stop: int, workers: Workers, weight: Tensor | None) -> Hessians:
    """The layer's outputs are subtracted token by token, or from the sums, whichever is less work."""
    if weight is None:
        return sums(sample, start, stop, workers)

    def short(rows: slice) -> tuple[Tensor, Tensor | None]:
        inputs, target = sample(rows)
        return inputs, None if target is None else target - linear(inputs, weight)

    def subtract(rows: slice) -> None:
        """The two sums nearly cancel, and what is left is divided by the Hessian: rounding that would show."""
        if found.cross is not None:
            found.cross[rows] -= exact_product(weight[rows], found.hessian)

    if stop - start < 1.5 * weight.shape[1]:
        return sums(short, start, stop, workers)
    found = sums(sample, start, stop, workers)
    workers.map(subtract, workers.pieces(len(weight), _ROWS_A_TASK))
    return found


def sums(sample: Sample, start: int, stop: int, workers: Workers, onto: Tensor | None = None) -> Hessians:
    """Over some tokens. `onto` is a Hessian to add to."""
    first, first_target = sample(slice(start, start + 1))
    width = first.shape[1]
    hessian = first.new_zeros(width, width) if onto is None else onto
    found = Hessians(hessian, None if first_target is None else first.new_zeros(first_target.shape[1], width))
    add, size, height = _add_floats, _TOKENS_A_CHUNK, 96 if width < 1024 else 128 if width < 4096 else 256
    if not first.is_cpu:
        add, size, height = _add_on_device, max(_GPU_VALUES_A_CHUNK // width, 1), _GPU_STRIPE
    elif width >= _NARROWEST_IN_INTEGERS and gains_by_integers(width, stop - start, width, width):
        add, size = _add_integers, 2 * _TOKENS_A_CHUNK
    # Only the lower triangle is summed, in stripes: the longest first, so that the threads end together.
    stripes = chunks(width, height)[::-1]

    def mirror(stripe: slice) -> None:
        hessian[: stripe.start, stripe] = hessian[stripe, : stripe.start].T
        corner = hessian[stripe, stripe]
        corner.copy_(corner.tril() + corner.tril(-1).T)

    for chunk in chunks(stop, size, start):
        add(sample, chunk, found, stripes, workers)
    workers.map(mirror, stripes)
    return found


def _add_on_device(sample: Sample, chunk: slice, onto: Hessians, stripes: list[slice], workers: Workers) -> None:
    inputs, targets = sample(chunk)
    for stripe in stripes:
        onto.hessian[stripe, : stripe.stop].addmm_(inputs[:, stripe].T, inputs[:, : stripe.stop])
    if onto.cross is not None and targets is not None:
        onto.cross.addmm_(targets.T, inputs)


def _add_integers(sample: Sample, chunk: slice, onto: Hessians, stripes: list[slice], workers: Workers) -> None:
    """Each channel has its own scales, so a huge one costs the others no digits."""
    outputs = 0 if onto.cross is None else len(onto.cross)
    inputs, targets = (int16.Packed.empty(own, chunk.stop - chunk.start) for own in (len(onto.hessian), outputs))

    def gather(rows: slice) -> None:
        own, target = sample(rows)
        inputs.fill(own.T, rows.start - chunk.start)
        if target is not None:
            targets.fill(target.T, rows.start - chunk.start)

    def multiply(task: tuple[int16.Packed, Tensor, slice]) -> None:
        left, out, rows = task
        int16.multiply(left, inputs, out, rows, add=True)

    tasks = [] if onto.cross is None else [(targets, onto.cross, rows) for rows in chunks(outputs, stripes[-1].stop)]
    workers.map(gather, chunks(chunk.stop, RUN, chunk.start))
    workers.map(multiply, tasks + [(inputs, onto.hessian, stripe) for stripe in stripes])


def _add_floats(sample: Sample, chunk: slice, onto: Hessians, stripes: list[slice], workers: Workers) -> None:
    outputs = 0 if onto.cross is None else len(onto.cross)
    inputs, targets = (torch.empty(chunk.stop - chunk.start, own) for own in (len(onto.hessian), outputs))

    def gather(rows: slice) -> None:
        own, target = sample(slice(chunk.start + rows.start, chunk.start + rows.stop))
        inputs[rows] = own
        if target is not None:
            targets[rows] = target

    def multiply(stripe: slice) -> None:
        onto.hessian[stripe, : stripe.stop] += exact_product(inputs[:, stripe].T, inputs[:, : stripe.stop])
        if onto.cross is not None:
            onto.cross[:, stripe] += exact_product(targets.T, inputs[:, stripe])

    workers.map(gather, chunks(len(inputs), _TOKENS_A_TASK))
    workers.map(multiply, stripes)
