"""How much KL each matrix would add on each grid, from one pass back through the float model, a block at a time.

To second order the KL of a small change is half the mean square of its effect on the log-likelihood of tokens that are
sampled from the model itself. For a matrix that is taken as a weight for each row, from the gradients of its outputs,
times one for each column, from the factor of its inputs' Hessian, times the grid's rounding noise.
"""

import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from qpipe.arch.block import Block
from qpipe.arch.spec import Module
from qpipe.arch.stream import Stream
from qpipe.arch.wiring import input_sets
from qpipe.checkpoint.tensors import Array
from qpipe.quantization.grid import Grid
from qpipe.quantization.methods import Task
from qpipe.quantization.rounding import round_to_nearest
from qpipe.quantization.solver.costs import SENSITIVITY_TOKENS
from qpipe.quantization.solver.factor import diagonal_factor, factorize
from qpipe.quantization.solver.layers import PLAIN_DAMPING
from qpipe.quantization.solver.moments import sums
from qpipe.quantization.solver.streams import buffer
from qpipe.quantization.solver.techniques import Techniques
from qpipe.quantization.solver.workers import Workers, cuts, product
from qpipe.support.progress import track

_HEAD_ROWS, _HEAD_TOKENS = 8192, 256

Losses = dict[str, dict[Grid, float]]


@dataclass(frozen=True)
class _Effect:
    """Of some tokens on the matrices that read one input."""

    inputs: Tensor  # each token's, times the size of its gradients
    rows: list[Tensor]  # for each matrix and output: the squared gradients, each times the inputs' squared size


def _effect(inputs: Tensor, gradients: Sequence[Tensor]) -> _Effect:
    squares, sizes = [gradient.square() for gradient in gradients], inputs.square().sum(1, keepdim=True)
    weights = torch.stack([square.sum(1) for square in squares]).sum(0).sqrt()
    return _Effect(inputs * weights[:, None], [(square * sizes).sum(0) for square in squares])


def expected_losses(task: Task, stream: Stream, windows: Array, use: Techniques, workers: Workers) -> Losses | None:
    """None if the float model's pass overflows."""
    windows = windows[: max(1, SENSITIVITY_TOKENS // windows.shape[1])]
    spec, length, scorer = stream.spec, windows.shape[1], _Scorer(task, use, workers, windows.size)
    states = buffer((spec.num_layers + 1, *windows.shape, spec.hidden_size), task.work / "states.spill")
    states[0] = stream.embed(windows)

    def advance(block: Block, index: int, window: int) -> None:
        states[index + 1, window] = block(states[index, window].to(workers.device))

    for index in track(range(spec.num_layers), "sensitivity: forward"):
        with stream.block(index, length) as block:
            workers.map(partial(advance, block, index), range(len(windows)))
    pieces = enumerate(states[-1].flatten(0, 1).split(_HEAD_TOKENS))
    slopes, effects = zip(*workers.map(partial(_through_head, stream), pieces), strict=True)
    scorer.add([spec.head], effects)
    gradients = list(torch.cat(slopes).view(states[0].shape))
    for index in track(range(spec.num_layers)[::-1], "sensitivity: backward"):
        with stream.block(index, length) as block:
            gradients, by_set = _through_block(block, states[index], gradients, workers)
        for roles, found in by_set.items():
            scorer.add([spec.block(index)[role] for role in roles], found)
    rows = stream.load(spec.embedding.weight, windows.reshape(-1)).cpu().requires_grad_()
    entered = stream.enter(rows, np.arange(windows.size) % length)
    scorer.add_lookups(
        spec.embedding, windows.reshape(-1), torch.autograd.grad(entered, rows, torch.cat(gradients).cpu())[0]
    )
    total = sum(loss for own in scorer.losses.values() for loss in own.values())
    return scorer.losses if 0 < total < math.inf else None


def losses_without_data(task: Task) -> Losses:
    """The weights' own relative error, squared."""
    assert task.budget is not None
    return {
        name: {
            grid: round_to_nearest(task.model.rows(f"{name}.weight"), grid, task.threads).error ** 2 for grid in grids
        }
        for name, grids in task.budget.choices.items()
    }


def _through_head(stream: Stream, piece: tuple[int, Tensor]) -> tuple[Tensor, _Effect]:
    seed, hidden = piece[0], piece[1].to(stream.device, copy=True).requires_grad_()
    normed, spec = stream.final_norm(hidden), stream.spec
    chances, slices = stream.logits(normed.detach()).softmax(1), cuts(spec.vocab_size, _HEAD_ROWS)
    draws = torch.rand(len(hidden), 1, generator=torch.Generator().manual_seed(seed))
    sampled = (chances.cpu().cumsum(1) < draws).sum(1).clamp(max=spec.vocab_size - 1)
    effect = _effect(normed.detach(), [(chances * (1 - chances)).sqrt()])  # the mean over all draws is known here
    chances[torch.arange(len(hidden)), sampled] -= 1
    slope = torch.stack([product(chances[:, rows], stream.load(spec.head.weight, rows)) for rows in slices]).sum(0)
    return torch.autograd.grad(normed, hidden, slope)[0], effect


def _through_block(
    block: Block, states: Tensor, gradients: list[Tensor], workers: Workers
) -> tuple[list[Tensor], dict[tuple[str, ...], list[_Effect]]]:
    """The gradients of the block's inputs by window, and the effects on each set of matrices with one input."""
    local, sets = threading.local(), input_sets(block.steps)

    def keep(role: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        local.inputs[role], local.outputs[role] = inputs[0].detach(), output

    def back(window: int) -> tuple[Tensor, dict[tuple[str, ...], _Effect]]:
        local.inputs, local.outputs = {}, {}
        hidden = states[window].to(workers.device, copy=True).requires_grad_()
        # The gradients of a GPU's fused attention are added in no fixed order.
        with nullcontext() if hidden.is_cpu else sdpa_kernel(SDPBackend.MATH):
            output = block(hidden)
        first, *rest = torch.autograd.grad(output, [hidden, *local.outputs.values()], gradients[window])
        found = dict(zip(local.outputs, rest, strict=True))
        reached = (own for own in sets if own[0] in found)
        effects = {own: _effect(local.inputs[own[0]], [found[role] for role in own]) for own in reached}
        del local.inputs, local.outputs
        return first, effects

    for role, layer in block.linears.items():
        layer.register_forward_hook(partial(keep, role))
    results = workers.map(back, range(len(states)))
    return [first for first, _ in results], {own: [found[own] for _, found in results if own in found] for own in sets}


class _Scorer:
    def __init__(self, task: Task, use: Techniques, workers: Workers, tokens: int) -> None:
        assert task.budget is not None
        self._task, self._use, self._workers, self._tokens = task, use, workers, tokens
        self.losses: Losses = {name: dict.fromkeys(grids, 0.0) for name, grids in task.budget.choices.items()}

    def add(self, modules: list[Module], effects: Sequence[_Effect]) -> None:
        if not (effects and any(module.name in self.losses for module in modules)):
            return
        inputs = torch.cat([effect.inputs for effect in effects])
        hessian = sums(lambda rows: (inputs[rows], None), 0, len(inputs), self._workers).hessian
        order = hessian.diagonal().argsort(stable=True)
        factor = factorize(hessian, order, PLAIN_DAMPING, self._workers) if self._use.feedback else None
        importance = (factor or diagonal_factor(hessian, order, PLAIN_DAMPING)).importance[order.argsort()]
        columns = (importance / (float(hessian.trace()) or math.inf)).cpu()
        for number, module in enumerate(modules):
            rows = torch.stack([effect.rows[number] for effect in effects]).sum(0).cpu()
            for grid in self.losses.get(module.name, ()):
                noise = self._noise(module, grid)
                self._count(module, grid, rows[:, None] * noise * columns.view(noise.shape[1], -1).sum(1))

    def add_lookups(self, module: Module, tokens: Array, gradients: Tensor) -> None:
        for grid in self.losses.get(module.name, ()):
            noise = self._noise(module, grid)[torch.tensor(tokens)]
            self._count(module, grid, noise * gradients.square().view(*noise.shape, -1).sum(2))

    def _noise(self, module: Module, grid: Grid) -> Tensor:
        """The variance of a weight's rounding error: [rows, groups]."""
        rounded = round_to_nearest(self._task.model.rows(module.weight), grid, self._task.threads)
        if grid.block:  # as one group: a budget's choices are all block types, or none is
            return torch.from_numpy(rounded.row_errors[:, None] / module.shape[1]).float()
        return torch.from_numpy(rounded.weight.scales).float().square() / 12

    def _count(self, module: Module, grid: Grid, terms: Tensor) -> None:
        self.losses[module.name][grid] += float(terms.double().sum()) / (2 * self._tokens)
