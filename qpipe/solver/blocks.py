"""Solves each group of layers as the lanes come to it, and saves the parts."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.formats import Format, Quantized
from qpipe.formats.base import pool
from qpipe.model.info import Linear
from qpipe.model.stream import Floats
from qpipe.model.structure import Fold, Structure
from qpipe.solver import folds
from qpipe.solver.conditions import LARGEST_HALF, passes_half
from qpipe.solver.guidance import guide_of
from qpipe.solver.hessians import Statistics, nothing_seen
from qpipe.solver.inputs import Waiting
from qpipe.solver.kept import as_stored
from qpipe.solver.layers import Scalable, Solution, solve
from qpipe.solver.matrix import Matrix
from qpipe.solver.methods import Task
from qpipe.solver.pooling import pooled, unreached
from qpipe.solver.smoothing import every_row
from qpipe.solver.store import Part, QuantizedModel
from qpipe.solver.techniques import Techniques
from qpipe.solver.workers import Workers, chunks
from qpipe.support.files import Json

_WIDENED_ROWS = 256


class BlockSolver:
    """`floats` gives the model as it is solved so far, and `source` as it was. `facts` go into each layer's record.

    That model runs without the channel scales, which cancel: those are folded only into what is stored.
    """

    def __init__(
        self,
        task: Task,
        structure: Structure,
        formats: dict[str, Format],
        facts: dict[str, Json],
        workers: Workers,
        source: Floats,
    ) -> None:
        self._source_floats, self._ranks = source, workers.ranks
        self._task, self._source, self._info, self._workers = task, task.model, task.model.info, workers
        self._formats, self._facts, self._use = formats, facts, Techniques(**task.options["techniques"])
        self._outputs, self._met = structure.outputs, [] if structure.is_known else ["unprobed"]
        self._groups = {name: group for group in structure.groups for name in group}
        self._folds = {frozenset(fold.consumers): fold for fold in structure.folds}
        self._part_of = {own.name: part for part, linears in self._info.parts.items() for own in linears}
        self._solved: dict[str, tuple[Quantized, Json]] = {}  # until their part is saved
        self._running: dict[str, Tensor | tuple[Quantized, Array | None]] = {}  # values, or codes and column scales
        self._changed: dict[str, dict[str, Array]] = {}  # by part: the float tensors that folds changed
        self._saved, self._stored = set[str](), list[QuantizedModel]()
        self._last_output: str | None = None

    def floats(self, name: str, rows: Array | slice) -> Array | Tensor:
        layer = name.removesuffix(".weight")
        if layer in self._saved and layer in self._formats:  # the embedding, or a block that runs again
            self._task.parts.wait()
            self._stored = self._stored or [QuantizedModel(self._source, self._task.parts.folder)]
            return self._stored[0].floats(name, rows)
        if layer not in self._running:
            return self._source_floats(name, rows)
        if isinstance(running := self._running[layer], Tensor):
            return running[rows]
        weight, channels = running
        wanted = np.arange(weight.shape[0])[rows]
        values = np.empty((len(wanted), weight.shape[1]), np.float32)

        def widen(own: slice) -> None:
            np.divide(weight.floats(wanted[own]), 1 if channels is None else channels, out=values[own])

        list(pool(self._task.threads).map(widen, chunks(len(wanted), _WIDENED_ROWS)))
        return values

    def take_saved(self, linears: Iterable[Linear]) -> bool:
        """Those of an interrupted run. False, and none is taken, unless all their parts are there."""
        parts = {self._part_of[own.name] for own in linears}
        if is_whole := all(map(self._task.parts.has, parts)):
            self._saved |= {own.name for part in parts for own in self._info.parts[part]}
        return is_whole

    def _unsolved(self, linears: Iterable[Linear]) -> list[Linear]:
        return [
            own
            for own in linears
            if own.name in self._formats and not (own.name in self._solved or own.name in self._saved)
        ]

    def _keep_stored(self, linears: list[Linear]) -> None:
        for own in self._unsolved(linears):
            if weight := as_stored(self._source, own, self._formats[own.name]):
                facts: Json = {"error": 0, "damping": None, "balanced": False, "met": []}
                self._solved[own.name], self._running[own.name] = (weight, facts), (weight, None)

    def solve_embedding(self) -> None:
        """An untied one. A row is looked up, not multiplied, so only the search for scales applies."""
        if self._unsolved([embedding := self._info.embedding]):
            seen = nothing_seen(embedding.shape[1], self._workers.device)
            self._solve([embedding], seen, [], replace(self._use, feedback=False))
        self._save("embedding")

    def solve_group(self, linears: list[Linear], waiting: Waiting) -> set[str]:
        """Returns all the layers that share this input."""
        names = dict.fromkeys(name for own in linears for name in self._groups.get(own.weight, [own.weight]))
        group = [self._info.by_weight[name] for name in names]
        self._keep_stored(group)
        if unsolved := self._unsolved(group):
            first, weights = unsolved[0], [self._weight(own) for own in unsolved if own is not self._info.head]
            is_output = len(group) == 1 and first.weight in self._outputs
            if not waiting.lanes:
                seen = unreached(first.shape[1], self._workers.device)
            elif first.expert is not None:
                seen = waiting.of_expert(first.expert, first.shape[1])
            elif is_output:
                seen = waiting.of_output_projection(weights[0], self._outputs[first.weight], self._use.weighting)
            else:  # a tied head is the blocks' input too, so it is not moved toward a target
                seen = waiting.of_input_projection(corrected=first.role != "embedding")
            self._solve(unsolved, pooled(seen, self._ranks), weights, self._use, is_output)
            if is_output:
                self._last_output = first.name
                self.note_range(lane.call.inputs for lane in waiting.lanes)
            part = self._part_of[first.name]
            if first.expert is not None and "experts" in part and not self._unsolved(self._info.parts[part]):
                self._save(part)
        return {own.name for own in group}

    def note_range(self, activations: Iterable[Tensor]) -> None:
        """Of the last output projection's inputs, or of the stream after it."""
        met = self._solved[self._last_output][1]["met"] if self._last_output in self._solved else ["fp16_range"]
        if "fp16_range" not in met and any(self._ranks.gathered(passes_half(activations))):
            met.append("fp16_range")

    def finish(self, linears: list[Linear]) -> bool:
        """Solves those of them that no token reached, and saves the parts that are whole. Returns whether all are."""
        self._keep_stored(linears)
        while left := self._unsolved(linears):
            fused = self._unsolved(self._info.fused_with(left[0]))
            seen = unreached(fused[0].shape[1], self._workers.device)
            self._solve(fused, seen, list(map(self._weight, fused)), self._use)
        for part in dict.fromkeys(self._part_of[own.name] for own in linears if own.name not in self._saved):
            if not self._unsolved(self._info.parts[part]):
                self._save(part)
        return not self._solved

    def _save(self, name: str) -> None:
        part = Part(self._changed.pop(name, {}))
        for own in self._info.parts[name]:
            if own.name in self._solved:
                (weight, facts), _ = self._solved.pop(own.name), self._running.pop(own.name)
                part.add(own, weight, **facts | self._facts.get(own.name, {}))
            self._saved.add(own.name)
        if self._ranks.number == 0:
            self._task.parts.save(name, part)
        if self._ranks.count > 1:  # the others may read it
            self._ranks.first(self._task.parts.wait)
        self._stored = []

    def _weight(self, linear: Linear, rows: slice = slice(None)) -> Tensor:
        return torch.as_tensor(self._source_floats(linear.weight, rows), device=self._workers.device)

    def _solve(
        self, linears: list[Linear], seen: Statistics, weights: list[Tensor], use: Techniques, is_output: bool = False
    ) -> None:
        """Without `weights`, the rows are read as they are needed."""
        by_format: dict[Format, list[int]] = {}
        for at, own in enumerate(linears):
            by_format.setdefault(self._formats[own.name], []).append(at)
        for fmt, places in by_format.items():
            alike = [linears[at] for at in places]
            amax = max((abs(float(end)) for at in places if weights for end in weights[at].aminmax()), default=0)
            rows = [weights[at].__getitem__ if weights else partial(self._weight, linears[at]) for at in places]
            matrices = [
                Matrix(fmt, own.shape[0], read, is_output, amax, guide_of(self._task, own, self._workers.device))
                for own, read in zip(alike, rows, strict=True)
            ]
            fold = self._fold_for(alike) if amax <= LARGEST_HALF else None  # no room to scale such weights up
            own_seen = seen if len(by_format) == 1 else seen.copy()
            scalable, channels = self._scalable(fold, fmt.float_type) if fold else None, None
            solution = self._from_first(partial(solve, matrices, own_seen, scalable, use, self._workers), alike)
            if fold and solution.scales is not None:
                channels = self._divide(fold, solution.scales.numpy(), self._part_of[alike[0].name], fmt.float_type)
            for own, weight, facts in zip(alike, solution.weights, solution.facts, strict=True):
                facts["met"] += self._met
                self._solved[own.name], self._running[own.name] = (weight, facts), (weight, channels)
            self._running |= {own.name: values for own, values in zip(alike, solution.values, strict=False)}

    def _from_first(self, make: Callable[[], Solution], linears: list[Linear]) -> Solution:
        """The first rank's solution, for all."""
        own = None if self._ranks.number else make()
        solution = self._ranks.first(lambda: replace(cast(Solution, own), values=[]))
        if not self._workers.pool:
            solution.values = (
                own.values if own else [torch.empty(one.shape, device=self._workers.device) for one in linears]
            )
        for values in solution.values:
            self._ranks.send(values)
        return solution

    def _fold_for(self, linears: list[Linear]) -> Fold | None:
        """Where their channel scales can go. No layer that stays float is changed."""
        fold = self._folds.get(frozenset(own.weight for own in linears))
        producer = self._info.by_weight.get(fold.producer) if fold else None
        if producer is None:
            return fold
        return fold if producer.name in self._solved and self._formats[producer.name].divides_rows else None

    def _scalable(self, fold: Fold, dtype: str) -> Scalable:
        used, sources = np.unique(fold.rows, return_inverse=True)
        if producer := self._info.by_weight.get(fold.producer):
            storable = partial(folds.storable_in_rows, self._solved[producer.name][0].scales[used], dtype)
        else:
            storable = partial(folds.storable_in_norm, self._source.floats(fold.producer)[used], fold.offset, dtype)
        return Scalable(torch.from_numpy(sources), storable)

    def _divide(self, fold: Fold, chosen: Array, part: str, dtype: str) -> Array:
        """Returns the scale of each of the consumers' columns."""
        source, changed = self._source, self._changed.setdefault(part, {})
        scales = every_row(chosen, np.unique(fold.rows), source.tensor_map.used[fold.producer].shape[0])
        if producer := self._info.by_weight.get(fold.producer):
            weight, facts = self._solved[producer.name]
            self._solved[producer.name] = folds.divide_rows(weight, scales), facts
        else:
            changed[fold.producer] = folds.divide_vector(source.floats(fold.producer), scales, fold.offset, dtype)
        if fold.bias:
            changed[fold.bias] = folds.divide_vector(source.floats(fold.bias), scales, 0, dtype)
        return scales[fold.rows]
