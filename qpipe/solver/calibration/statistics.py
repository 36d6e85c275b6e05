"""The source model's activations, channel by channel, at the input of every linear layer in the blocks."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.saving import read_facts, save_tensors
from qpipe.checkpoint.tensors import Array, map_file
from qpipe.errors import refusal
from qpipe.model.info import Linear, block_part
from qpipe.model.lockstep import Lane
from qpipe.model.opening import open_model
from qpipe.model.resuming import read_snapshots, save_snapshots
from qpipe.model.source import SourceModel
from qpipe.model.stream import Hooks, Weights
from qpipe.solver.lanes import all_batches, steps_of
from qpipe.solver.smoothing import merged
from qpipe.solver.workers import open_workers
from qpipe.support.progress import track


def collect_statistics(source: SourceModel, tokens: Array, out: Path, work: Path, threads: int) -> None:
    """Write one file a block: for each layer, its inputs' [lowest, highest, mean square] by channel.

    A lane runs on one thread and lanes are summed in order, so the bytes do not depend on `threads`.
    """
    with open_workers(threads, gpu=False) as workers:
        model = open_model(source)
        weights, texts = Weights(model, source.floats, math.inf), all_batches(tokens, out, workers.device)
        seen: list[dict[str, Array]] = [{} for _ in texts]
        lanes = [Lane(weights, own, Hooks(partial(_record, kept))) for own, kept in zip(texts, seen, strict=True)]
        snapshots, passed = read_snapshots(model, len(lanes), work)
        for lane in lanes if snapshots else ():
            lane.snapshot = snapshots.pop(0)
        with steps_of(lanes, workers, work) as steps:
            ends = (step.ended_block for step in steps if step.ended_block)
            for block in track(ends, "calibrate", len(model.info.blocks) - len(passed)):
                _save(model.linears_in(block), seen, out)
                save_snapshots(lanes, work)


def _record(seen: dict[str, Array], linears: list[Linear], inputs: Tensor) -> Tensor:
    if inputs.numel():
        # The first token's activations can be a thousand times the rest. They set the range but not the mean square.
        every, usual = (own.flatten(0, -2) for own in (inputs, inputs[..., min(1, inputs.shape[-2] - 1) :, :]))
        found = torch.stack([every.amin(0), every.amax(0), usual.square().mean(0)]).numpy()
        seen |= dict.fromkeys((own.name for own in linears), found)
    return inputs


def _save(linears: list[Linear], seen: Sequence[dict[str, Array]], out: Path) -> None:
    """An expert that got no token takes the statistics of the others."""
    by_name = {own.name: [lane.pop(own.name) for lane in seen if own.name in lane] for own in linears}
    found = {name: merged(own) for name, own in by_name.items() if own}
    if broken := [name for name, values in found.items() if not np.isfinite(values).all()]:
        cause = f"the inputs of {broken[0]} overflow float32 in the source model."
        raise refusal(cause, "check that the checkpoint generates text in transformers.")
    for index in dict.fromkeys(own.block for own in linears if own.block is not None):
        path, block = out / f"{block_part(index)}.safetensors", [own for own in linears if own.block == index]
        kept, unreached = (map_file(path), read_facts(path)["unreached"]) if path.exists() else ({}, [])
        for own in block:
            if own.name in found:
                kept[own.name] = found[own.name]
            elif alike := [found[other.name] for other in block if other.label == own.label and other.name in found]:
                kept[own.name], unreached = merged(alike), list(dict.fromkeys([*unreached, own.name]))
        save_tensors(path, kept, {"unreached": unreached})
