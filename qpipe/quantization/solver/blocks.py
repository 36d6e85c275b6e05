"""Takes the calibration tokens through one block, in the float model and in the quantized one, solving on the way."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qpipe.arch.block import Block
from qpipe.arch.model import FloatModel
from qpipe.arch.spec import Module
from qpipe.arch.wiring import Branch, Step, readers_by_norm
from qpipe.checkpoint.tensors import Array
from qpipe.quantization.grid import Grid, Quantized, scale_of
from qpipe.quantization.smoothing import every_row
from qpipe.quantization.solver import folds
from qpipe.quantization.solver.conditions import passes_half
from qpipe.quantization.solver.layers import Fold, solve
from qpipe.quantization.solver.matrix import Matrix
from qpipe.quantization.solver.moments import Seen
from qpipe.quantization.solver.observing import Observer
from qpipe.quantization.solver.workers import cuts
from qpipe.quantization.store import Part
from qpipe.support.files import Json


class BlockSolver:
    """The block's modules start with the float weights and get the quantized ones as they are solved.

    They run without the channel scales, which cancel: those are folded only into what is stored.
    """

    def __init__(self, model: FloatModel, index: int, block: Block, grids: dict[str, Grid], observer: Observer) -> None:
        self._model, self._block, self._grids, self._observer = model, block, grids, observer
        self._modules, self._workers, self._streams = model.spec.block(index), observer.workers, observer.streams
        self._feeds = model.spec.feeds(index)
        self._solved: dict[str, tuple[Quantized, Json]] = {}  # by role
        self._floats: dict[str, Array] = {}  # the float tensors that folds changed

    def run(self) -> Part:
        for step in self._block.steps:
            self._readers(step)
            if step[0].experts:
                self._mixture(step)
            else:
                self._writers(step)
        part = Part(self._floats)
        for role, (weight, facts) in self._solved.items():
            part.add(self._modules[role], weight, **facts)
        return part

    def _advance(self, step: Step, stream: Tensor) -> None:
        def advance(window: slice) -> None:
            stream[window] += self._block.change(step, stream[window].to(self._workers.device)).cpu()

        self._observer.each_window(advance, stream)

    def _readers(self, step: Step) -> None:
        """Also takes the float model's stream past the step, while the weights are still its own."""
        readers = {norm: roles for norm, roles in readers_by_norm(step).items() if self._quantized(roles)}
        seen = {norm: self._observer.behind_norm(self._block.norms[norm]) for norm in readers}
        self._advance(step, self._streams.source)
        for norm, roles in readers.items():
            self._solve(roles, seen.pop(norm))

    def _writers(self, step: Step) -> None:
        """The last writer makes up for the stream's whole drift, unless a norm follows it."""
        block, streams, observer, device = self._block, self._streams, self._observer, self._workers.device
        inners = dict(zip(step, streams.inner([self._modules[own.writer].shape[1] for own in step]), strict=True))

        def enter(window: slice) -> None:
            for branch, inner in inners.items():
                inner[window] = block.inner(branch, block.norms[branch.norm](streams.quantized[window].to(device)))

        def leave(branch: Branch, window: slice) -> None:
            streams.quantized[window] += block.write(branch, inners[branch][window].to(device)).cpu()

        observer.each_window(enter, streams.quantized)
        for branch, inner in inners.items():
            if self._quantized([branch.writer]):
                corrected = branch is step[-1] and not branch.post_norm
                seen = observer.before_writer(inner, block.linears[branch.writer], corrected)
                self._solve([branch.writer], seen, writes_stream=True)
                del seen
            observer.each_window(partial(leave, branch), inner)
            if branch.writer in self._solved and (passes_half(inner) or passes_half(streams.quantized)):
                self._solved[branch.writer][1]["met"].append("fp16_range")

    def _mixture(self, step: Step) -> None:
        """Each expert is solved on the tokens that are routed to it."""
        block, observer, norm = self._block, self._observer, self._block.norms[step[0].norm]
        routing = observer.of_every_token(lambda hidden: block.routing(norm(hidden)))

        def inner(expert: Branch, hidden: Tensor) -> Tensor:
            return block.inner(expert, norm(hidden))

        for expert, shares in zip(step[0].experts, routing.T, strict=True):
            for roles, inputs in ((expert.readers, norm), ((expert.writer,), partial(inner, expert))):
                if self._quantized(roles):
                    self._solve(roles, observer.routed(shares, inputs, self._modules[roles[0]].shape[1]))
        self._advance(step, self._streams.quantized)

    def _quantized(self, roles: Sequence[str]) -> list[Module]:
        return [self._modules[role] for role in roles if self._modules[role].name in self._grids]

    def _solve(self, roles: Sequence[str], seen: Seen, writes_stream: bool = False) -> None:
        by_grid: dict[Grid, list[Module]] = {}
        for module in self._quantized(roles):
            by_grid.setdefault(self._grids[module.name], []).append(module)
        for modules in by_grid.values():
            self._solve_alike(modules, seen if len(by_grid) == 1 else seen.copy(), writes_stream)

    def _solve_alike(self, modules: list[Module], seen: Seen, writes_stream: bool) -> None:
        tensors = [self._block.linears[module.role].weight for module in modules]
        grid = self._grids[modules[0].name]
        scale = scale_of(abs(float(end)) for tensor in tensors for end in tensor.aminmax()) if grid.fp8 else 1.0
        matrices = [Matrix(grid, len(tensor), tensor.__getitem__, writes_stream, scale) for tensor in tensors]
        producer = None if any(map(passes_half, tensors)) else self._producer(modules)  # no room to scale those up
        fold = self._fold(producer) if producer else None
        solution = solve(matrices, seen, fold, self._observer.techniques, self._workers)
        channels = torch.ones(())
        if producer and fold and solution.scales is not None:
            self._divide(producer, solution.scales.numpy())
            channels = solution.scales[fold.sources]
        for module, tensor, weight, facts in zip(modules, tensors, solution.weights, solution.facts, strict=True):
            self._solved[module.role] = weight, facts
            self._workers.map(partial(_widen, weight, channels, tensor), cuts(len(tensor), 256))

    def _producer(self, modules: list[Module]) -> Module | None:
        """The module that can take their channel scales. No layer that stays float is changed."""
        roles = {module.role for module in modules}
        found = [self._modules[role] for role, readers in self._feeds.items() if set(readers) == roles]
        return next((module for module in found if not module.is_matrix or module.role in self._solved), None)

    def _fold(self, producer: Module) -> Fold:
        used, sources = np.unique(self._model.spec.producing_rows(producer), return_inverse=True)
        if producer.is_matrix:
            storable = partial(folds.storable_in_rows, self._solved[producer.role][0].scales[used])
        else:
            storable = partial(folds.storable_in_norm, self._model.floats(producer.weight))
        return Fold(torch.from_numpy(sources), storable)

    def _divide(self, producer: Module, chosen: Array) -> None:
        scales = every_row(chosen, np.unique(self._model.spec.producing_rows(producer)), producer.shape[0])
        for name, shape in producer.tensors.items():
            if len(shape) == 1:
                self._floats[name] = folds.narrowed(self._model.floats(name) / scales)
            else:
                weight, facts = self._solved[producer.role]
                self._solved[producer.role] = folds.divide_rows(weight, scales), facts


def _widen(weight: Quantized, channels: Tensor, target: Tensor, rows: slice) -> None:
    target[rows] = torch.from_numpy(weight.floats(rows)) / channels
