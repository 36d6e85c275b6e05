"""What calibration's lanes are given, and how they are run: on the workers, with their activations within a limit."""

from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

import torch

from qpipe.checkpoint.tensors import Array, map_file
from qpipe.model.images import read_samples
from qpipe.model.lockstep import Batch, Lane, Step, batches, lockstep
from qpipe.model.spilling import Spill
from qpipe.solver import costs
from qpipe.solver.methods import IMAGES_FILE, TOKENS_FILE, Task
from qpipe.solver.workers import Workers
from qpipe.support.spacing import spread


def text_samples(task: Task) -> Array:
    """Any leading share of them is evenly spaced over the text."""
    tokens = map_file(task.calibration / TOKENS_FILE)[task.samples]
    return tokens[spread(len(tokens))]


def all_batches(text: Array, calibration: Path, device: torch.device) -> list[Batch]:
    """Of that text, with the rows that have images spaced evenly among them."""
    images = read_samples(path) if (path := calibration / IMAGES_FILE).exists() else []
    kinds: list[Sequence[Batch]] = [batches(text, device), images]
    placed = [((at + 0.5) / len(own), batch) for own in kinds for at, batch in enumerate(own)]
    return [batch for _, batch in sorted(placed, key=lambda pair: pair[0])]


def steps_of(lanes: Sequence[Lane], workers: Workers, work: Path, kept: float = 0) -> closing[Generator[Step]]:
    """`kept` is what the lanes keep of earlier blocks, in bytes."""
    model, allowance = lanes[0].model, None
    limit = costs.activation_limit(model.info) if workers.pool else workers.memory // 2
    if kept + costs.activation_bytes(model.info, sum(lane.tokens.numel() for lane in lanes)) > limit:
        allowance = 0 if kept else limit // len(lanes)
    return closing(lockstep(lanes, workers.map, Spill(model, work, allowance, workers.threads), workers.ranks.gathered))
