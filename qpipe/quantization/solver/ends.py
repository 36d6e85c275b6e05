"""The embedding and the output head."""

from dataclasses import replace
from functools import partial

import torch

from qpipe.arch.model import FloatModel
from qpipe.arch.spec import Module
from qpipe.arch.stream import Stream
from qpipe.quantization.grid import Grid, Quantized
from qpipe.quantization.solver import folds
from qpipe.quantization.solver.layers import Fold, solve
from qpipe.quantization.solver.matrix import Matrix
from qpipe.quantization.solver.moments import nothing_seen
from qpipe.quantization.solver.observing import Observer
from qpipe.quantization.store import Part


def _matrix(model: FloatModel, module: Module, grid: Grid, device: torch.device) -> Matrix:
    return Matrix(grid, module.shape[0], lambda rows: torch.from_numpy(model.floats(module.weight, rows)).to(device))


def solve_embedding(model: FloatModel, grid: Grid, observer: Observer) -> tuple[Part, Quantized]:
    """An untied one. A row is looked up, not multiplied, so only the search for scales applies."""
    module, workers, part = model.spec.embedding, observer.workers, Part()
    matrix, seen = _matrix(model, module, grid, workers.device), nothing_seen(module.shape[1], workers.device)
    solution = solve([matrix], seen, None, replace(observer.techniques, feedback=False), workers)
    part.add(module, solution.weights[0], **solution.facts[0])
    return part, solution.weights[0]


def solve_head(model: FloatModel, stream: Stream, grid: Grid, observer: Observer) -> Part:
    """A tied head is the blocks' input too, so it is neither moved toward a target nor given channel scales."""
    spec, workers, part = model.spec, observer.workers, Part()
    seen = observer.behind_norm(stream.final_norm, corrected=not spec.tied)
    gains = model.floats(spec.final_norm.weight)
    fold = None if spec.tied else Fold(torch.arange(len(gains)), partial(folds.storable_in_norm, gains))
    solution = solve([_matrix(model, spec.head, grid, workers.device)], seen, fold, observer.techniques, workers)
    part.add(spec.head, solution.weights[0], **solution.facts[0])
    if solution.scales is not None:
        for name in spec.final_norm.tensors:
            part.tensors[name] = folds.narrowed(model.floats(name) / solution.scales.numpy())
    return part
