"""Takes the calibration tokens through one block, in the float model and in the quantized one, solving on the way."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from qpipe.arch.model import FloatModel
from qpipe.arch.spec import SUBLAYERS, Module, Sublayer
from qpipe.arch.stream import Block
from qpipe.checkpoint.tensors import Array
from qpipe.quantization.grid import Grid, Quantized
from qpipe.quantization.smoothing import producers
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
        self._solved: dict[str, tuple[Quantized, Json]] = {}  # by role
        self._floats: dict[str, Array] = {}  # the float tensors that folds changed

    def run(self) -> Part:
        for sublayer in SUBLAYERS:
            self._sublayer(sublayer)
        part = Part(self._floats)
        for role, (weight, facts) in self._solved.items():
            part.add(self._modules[role], weight, **facts)
        return part

    def _sublayer(self, sublayer: Sublayer) -> None:
        streams, observer, device = self._streams, self._observer, self._workers.device
        norm, writer = self._block.roles[sublayer.norm], self._block.roles[sublayer.writer]
        inner = streams.inner(self._modules[sublayer.writer].shape[1])
        with self._block.inside(sublayer) as until_writer:

            def advance_source(window: slice) -> None:
                streams.source[window] += writer(until_writer(streams.source[window].to(device))).cpu()

            def enter(window: slice) -> None:
                inner[window] = until_writer(streams.quantized[window].to(device))

            def leave(window: slice) -> None:
                streams.quantized[window] += writer(inner[window].to(device)).cpu()

            seen = observer.behind_norm(norm) if self._quantized(sublayer.readers) else None
            observer.each_window(advance_source, streams.source)
            if seen:
                self._solve(sublayer.readers, seen)
            observer.each_window(enter, inner)
            seen = observer.before_writer(inner, writer) if self._quantized([sublayer.writer]) else None
            if seen:
                self._solve([sublayer.writer], seen, writes_stream=True)
            observer.each_window(leave, inner)
        if seen and (passes_half(inner) or passes_half(streams.quantized)):
            self._solved[sublayer.writer][1]["met"].append("fp16_range")

    def _quantized(self, roles: Sequence[str]) -> list[Module]:
        return [self._modules[role] for role in roles if self._modules[role].name in self._grids]

    def _solve(self, roles: Sequence[str], seen: Seen, writes_stream: bool = False) -> None:
        by_grid: dict[Grid, list[Module]] = {}
        for module in self._quantized(roles):
            by_grid.setdefault(self._grids[module.name], []).append(module)
        for modules in by_grid.values():
            self._solve_alike(modules, seen if len(by_grid) == 1 else seen.copy(), writes_stream)

    def _solve_alike(self, modules: list[Module], seen: Seen, writes_stream: bool) -> None:
        tensors = [self._block.roles[module.role].weight.data for module in modules]
        matrices = [
            Matrix(self._grids[module.name], len(tensor), tensor.__getitem__, writes_stream)
            for module, tensor in zip(modules, tensors, strict=True)
        ]
        producer = None if any(map(passes_half, tensors)) else self._producer(modules)  # no room to scale those up
        fold = self._fold(producer, modules[0].shape[1]) if producer else None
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
        found = [self._modules[role] for role, readers in self._model.spec.feeds.items() if set(readers) == roles]
        return next((module for module in found if not module.is_matrix or module.role in self._solved), None)

    def _fold(self, producer: Module, inputs: int) -> Fold:
        sources = torch.from_numpy(producers(self._model.spec, producer.shape[0], inputs))
        if producer.is_matrix:
            return Fold(sources, partial(folds.storable_in_rows, self._solved[producer.role][0]))
        return Fold(sources, partial(folds.storable_in_norm, self._model.floats(producer.weight)))

    def _divide(self, producer: Module, scales: Array) -> None:
        for name, shape in producer.tensors.items():
            if len(shape) == 1:
                self._floats[name] = folds.narrowed(self._model.floats(name) / scales)
            else:
                weight, facts = self._solved[producer.role]
                self._solved[producer.role] = folds.divide_rows(weight, scales), facts


def _widen(weight: Quantized, channels: Tensor, target: Tensor, rows: slice) -> None:
    target[rows] = torch.from_numpy(weight.floats(rows)) / channels
