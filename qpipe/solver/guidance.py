"""Measures how the model's KL depends on each layer's outputs: the Hessians that `row_feedback` takes.

They are sums of the outer products of `backward`'s gradients. The samples go there and back in waves, and each block's
sums are a file that says how many waves are in it. So memory holds one block's, and a killed run goes on at its wave.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from qpipe.checkpoint.saving import is_sound, read_facts, save_tensors
from qpipe.checkpoint.tensors import Array, map_file
from qpipe.model.info import Linear
from qpipe.model.lockstep import batches
from qpipe.model.network import Matmul
from qpipe.model.stream import StreamedModel, Weights
from qpipe.model.tensors import as_slice
from qpipe.solver import costs
from qpipe.solver.backward import BackwardLane, there_and_back
from qpipe.solver.hessians import sums
from qpipe.solver.inputs import Tokens
from qpipe.solver.methods import Task
from qpipe.solver.workers import Workers, chunks
from qpipe.support.progress import track

_LARGEST_INPUT = 4  # times the median one


class _GradientLane(BackwardLane):
    def __init__(self, weights: Weights, tokens: Tensor, seed: int, wanted: set[str]) -> None:
        super().__init__(weights, tokens, seed)
        self._wanted, self.gradients = wanted, dict[str, Tensor]()

    def record(self, call: Matmul, inputs: Tensor, gradients: Tensor) -> None:
        """A token counts by its input's size. A few have huge gradients, and would be all that the sums know."""
        for slot in self.model.slots(call.parameter, call.expert):
            if slot.name in self._wanted and len(inputs):
                if len(self.gradients.get(slot.name, ())) != len(gradients):
                    outputs = self.model.info.by_weight[slot.name].shape[0]
                    self.gradients[slot.name] = gradients.new_zeros(len(gradients), outputs)
                own, sizes = gradients[:, as_slice(slot.into)], inputs.norm(dim=1, keepdim=True)
                weights = (sizes / sizes.median()).clamp(max=_LARGEST_INPUT) / own.norm(dim=1, keepdim=True).sqrt()
                self.gradients[slot.name][:, as_slice(slot.rows)] = own * weights.nan_to_num(0, 0)


def _path(task: Task, block: int | None) -> Path:
    return task.work / "guidance" / f"{block}.safetensors"


def _waves_in(path: Path) -> int:
    return int(read_facts(path)["waves"]) if path.exists() else 0


def guide_of(task: Task, linear: Linear, device: torch.device) -> Tensor | None:
    path = _path(task, linear.block)
    found = map_file(path).get(linear.weight) if path.exists() else None
    return None if found is None else torch.tensor(found, device=device)


def measure_guides(task: Task, model: StreamedModel, weights: Weights, samples: Array, workers: Workers) -> None:
    """A model whose code has no gradients is left without."""
    guided = [own for own in model.info.linears if own.name in task.formats and costs.is_guided(own)]
    paths, wanted = [_path(task, block) for block in {own.block for own in guided}], {own.weight for own in guided}
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        if not is_sound(path):
            path.unlink(missing_ok=True)
    samples = samples[: math.ceil(costs.GUIDANCE_TOKENS / samples.shape[1])]
    waves = chunks(len(samples), math.ceil(costs.wave_tokens(bool(task.options["gpu"])) / samples.shape[1]))
    for number in track(range(min(map(_waves_in, paths), default=len(waves)), len(waves)), "guidance"):
        start, texts = waves[number].start, batches(samples[waves[number]], workers.device)
        lanes = [_GradientLane(weights, tokens, start + at, wanted) for at, tokens in enumerate(texts)]
        with there_and_back(lanes, workers, task.work) as steps:
            for _ in steps:
                _add(task, lanes, number, workers)
        _add(task, lanes, number, workers)
        if not all(lane.has_gradients for lane in lanes):
            return


def _add(task: Task, lanes: Sequence[_GradientLane], wave: int, workers: Workers) -> None:
    by_block: dict[int | None, list[str]] = {}
    for name in sorted({name for lane in lanes for name in lane.gradients}):
        by_block.setdefault(task.model.info.by_weight[name].block, []).append(name)
    for block, names in by_block.items():
        found = {name: [lane.gradients.pop(name) for lane in lanes if name in lane.gradients] for name in names}
        if _waves_in(path := _path(task, block)) == wave:
            before = map_file(path) if wave else {}
            tiles = {name: _tiles(found.pop(name), workers).cpu().numpy() + before.get(name, 0) for name in names}
            save_tensors(path, before | tiles, {"waves": wave + 1})


def _tiles(gradients: list[Tensor], workers: Workers) -> Tensor:
    outputs = gradients[0].shape[1]

    def tile(columns: slice) -> Tensor:
        own = Tokens(part[:, columns] for part in gradients)
        return sums(lambda rows: (own[rows], None), 0, len(own), workers).hessian

    return torch.stack([tile(columns) for columns in chunks(outputs, costs.tile_of(outputs))])
