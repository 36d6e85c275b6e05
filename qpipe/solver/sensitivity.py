"""How much KL each matrix would add in each format, from one `backward` pass.

A matrix's Fisher information is taken as a weight for each row, from the gradients of its outputs, times one for each
column, from the factor of its inputs' Hessian. That is multiplied by the rounding noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.formats import Format
from qpipe.model.info import Linear
from qpipe.model.lockstep import batches
from qpipe.model.network import Matmul
from qpipe.model.stream import StreamedModel, Weights
from qpipe.model.structure import Structure
from qpipe.model.tensors import as_slice
from qpipe.solver.backward import BackwardLane, there_and_back
from qpipe.solver.cholesky import diagonal_factor, factorize
from qpipe.solver.costs import BACKWARD_WEIGHT_BYTES, SENSITIVITY_TOKENS
from qpipe.solver.hessians import sums
from qpipe.solver.inputs import Tokens
from qpipe.solver.layers import PLAIN_DAMPING
from qpipe.solver.methods import Task
from qpipe.solver.products import product
from qpipe.solver.workers import Workers
from qpipe.support.progress import track

Losses = dict[str, dict[Format, float]]


@dataclass(frozen=True)
class _Effect:
    """Of a lane's tokens on one matrix."""

    inputs: Tensor
    sizes: Tensor  # each token's squared gradients
    rows: Tensor  # each output's squared gradients, each times the inputs' squared size


class _EffectLane(BackwardLane):
    def __init__(self, weights: Weights, tokens: Tensor, seed: int) -> None:
        super().__init__(weights, tokens, seed)
        self.effects: dict[str, _Effect] = {}

    def record(self, call: Matmul, inputs: Tensor, gradients: Tensor) -> None:
        squares = gradients.square()
        by_output = product(inputs.square().sum(1)[None], squares)[0]
        for slot in self.model.slots(call.parameter, call.expert):
            if linear := self.model.info.by_weight.get(slot.name):
                sizes, rows = squares[:, as_slice(slot.into)].sum(1), by_output.new_zeros(linear.shape[0])
                rows[as_slice(slot.rows)] = by_output[as_slice(slot.into)]
                if (known := self.effects.get(slot.name)) and known.sizes.shape == sizes.shape:
                    sizes, rows = sizes + known.sizes, rows + known.rows
                self.effects[slot.name] = _Effect(inputs, sizes, rows)


def expected_losses(
    task: Task, model: StreamedModel, structure: Structure, samples: Array, workers: Workers
) -> Losses | None:
    """None if the source's pass overflows, or has no gradients."""
    samples, info = samples[: max(1, SENSITIVITY_TOKENS // samples.shape[1])], model.info
    weights, scorer = (
        Weights(model, task.model.floats, BACKWARD_WEIGHT_BYTES),
        _Scorer(task, structure, workers, samples.size),
    )
    lanes = [_EffectLane(weights, tokens, seed) for seed, tokens in enumerate(batches(samples, workers.device))]
    with there_and_back(lanes, workers, task.work) as steps:
        for _ in track(steps, "sensitivity", 2 * len(info.blocks)):
            scorer.take(lanes)
    scorer.take(lanes)
    for ids, rows in (own for lane in lanes for own in lane.lookups):
        if rows.grad is not None:
            scorer.add_lookups(info.embedding, ids.flatten().cpu(), rows.grad.flatten(0, -2).cpu())
    total = sum(loss for own in scorer.losses.values() for loss in own.values())
    return scorer.losses if 0 < total < math.inf and all(lane.has_gradients for lane in lanes) else None


def losses_without_data(task: Task) -> Losses:
    """The weights' own relative error, squared."""
    assert task.budget is not None
    return {
        name: {fmt: fmt.round_to_nearest(task.model.rows(f"{name}.weight"), task.threads).error ** 2 for fmt in formats}
        for name, formats in task.budget.choices.items()
    }


class _Scorer:
    def __init__(self, task: Task, structure: Structure, workers: Workers, tokens: int) -> None:
        assert task.budget is not None
        self._task, self._workers, self._tokens = task, workers, tokens
        self._groups = {name: group for group in structure.groups for name in group}
        self._noises: dict[Format, Tensor] = {}  # the embedding's, which every lane needs
        self.losses: Losses = {name: dict.fromkeys(formats, 0.0) for name, formats in task.budget.choices.items()}

    def take(self, lanes: Sequence[_EffectLane]) -> None:
        names = sorted({name for lane in lanes for name in lane.effects})
        for group in dict.fromkeys(self._groups.get(name, (name,)) for name in names):
            found = [{name: lane.effects.pop(name) for name in group if name in lane.effects} for lane in lanes]
            if any(name.removesuffix(".weight") in self.losses for own in found for name in own):
                self._add([own for own in found if own])

    def _add(self, by_lane: list[dict[str, _Effect]]) -> None:
        inputs = Tokens(
            next(iter(own.values())).inputs
            * torch.stack([effect.sizes for effect in own.values()]).sum(0).sqrt()[:, None]
            for own in by_lane
        )
        if not len(inputs):
            return
        hessian = sums(lambda rows: (inputs[rows], None), 0, len(inputs), self._workers).hessian
        order, compensates = hessian.diagonal().argsort(stable=True), self._task.options["techniques"]["feedback"]
        factor = factorize(hessian, order, PLAIN_DAMPING, self._workers) if compensates else None
        importance = (factor or diagonal_factor(hessian, order, PLAIN_DAMPING)).importance[order.argsort()]
        columns = (importance / (float(hessian.trace()) or math.inf)).cpu()
        for name in by_lane[0]:
            linear = self._task.model.info.by_weight[name]
            rows = torch.stack([own[name].rows for own in by_lane if name in own]).sum(0).cpu()
            for fmt in self.losses.get(linear.name, ()):
                noise = self._noise(linear, fmt)
                self._count(linear, fmt, rows[:, None] * noise * columns.view(noise.shape[1], -1).sum(1))

    def add_lookups(self, linear: Linear, ids: Tensor, gradients: Tensor) -> None:
        for fmt in self.losses.get(linear.name, ()):
            if fmt not in self._noises:
                self._noises[fmt] = self._noise(linear, fmt)
            noise = self._noises[fmt][ids]
            self._count(linear, fmt, noise * gradients.square().view(*noise.shape, -1).sum(2))

    def _noise(self, linear: Linear, fmt: Format) -> Tensor:
        rounded = fmt.round_to_nearest(self._task.model.rows(linear.weight), self._task.threads)
        return torch.from_numpy(fmt.noise(rounded)).float()

    def _count(self, linear: Linear, fmt: Format, terms: Tensor) -> None:
        self.losses[linear.name][fmt] += float(terms.double().sum()) / (2 * self._tokens)
