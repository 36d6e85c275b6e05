"""Takes the solver through a model, from where an interrupted run stopped."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from qpipe.checkpoint.tensors import Array
from qpipe.errors import QpipeError
from qpipe.formats import Format, format_of
from qpipe.formats.base import pool
from qpipe.model.finite import amax_of
from qpipe.model.network import tensors_in
from qpipe.model.opening import open_model
from qpipe.model.probe import find_structure
from qpipe.model.resuming import read_snapshots, save_snapshots
from qpipe.model.stream import StreamedModel, Weights
from qpipe.model.structure import Structure
from qpipe.solver.allocation import apply_ratio
from qpipe.solver.blocks import BlockSolver
from qpipe.solver.budget import spend
from qpipe.solver.costs import BACKWARD_WEIGHT_BYTES
from qpipe.solver.guidance import measure_guides
from qpipe.solver.inputs import SolverLane, Waiting
from qpipe.solver.lanes import all_batches, steps_of, text_samples
from qpipe.solver.methods import Task
from qpipe.solver.prefetch import source_floats
from qpipe.solver.products import linear
from qpipe.solver.ranks import Ranks, open_ranks
from qpipe.solver.sensitivity import expected_losses, losses_without_data
from qpipe.solver.store import Part, too_large
from qpipe.solver.workers import Workers, on_tensor_cores, open_workers
from qpipe.support.files import Json, read_json, write_json
from qpipe.support.progress import track

_ALWAYS_SAVED, _SAVED_A_SECOND, _LONGEST_UNSAVED = 2**24, 2e6, 300  # bytes of snapshots, and seconds


def run_solver(task: Task) -> None:
    _refuse_huge_weights(task)
    device = torch.device("cuda" if task.options["gpu"] else "cpu")
    count = min(task.options["processes"], len(all_batches(text_samples(task), task.calibration, device)))
    each = partial(_run_rank, replace(task, threads=max(task.threads // count, 1)))
    with open_ranks(count, bool(task.options["gpu"]), each) as ranks:
        each(ranks)


def _run_rank(task: Task, ranks: Ranks) -> None:
    samples, info = text_samples(task), task.model.info
    with open_workers(task.threads, task.options["gpu"] is not None, ranks, task.work) as workers, ExitStack() as stack:
        model = open_model(task.model, workers.device)
        structure = find_structure(model)
        stack.enter_context(on_tensor_cores())
        source = stack.enter_context(source_floats(task.model, workers))
        formats = ranks.first(lambda: _choose_formats(task, model, structure, samples, workers.alone))
        if task.options["techniques"]["guidance"]:
            weights = Weights(model, source, BACKWARD_WEIGHT_BYTES, linear)
            ranks.first(partial(measure_guides, task, model, weights, samples, workers.alone))
        solver = BlockSolver(task, structure, *formats, workers, source)
        texts = ranks.share(all_batches(samples, task.calibration, workers.device))
        followed = texts[: math.ceil(task.options["techniques"]["correction"] * len(texts))]
        lanes, sources = (
            [SolverLane(weights, batch, structure.outputs) for batch in own]
            for weights, own in (
                (Weights(model, solver.floats, math.inf, linear), texts),
                (Weights(model, source, math.inf, linear), followed),
            )
        )
        work = task.work / f"rank-{ranks.number}" if ranks.number else task.work
        work.mkdir(exist_ok=True)
        done = _resume(model, solver, [*lanes, *sources], work, ranks)
        if not (done or info.tied):
            solver.solve_embedding()
        blocks = _solve_blocks(solver, lanes, sources, workers, replace(task, work=work))
        for _ in blocks if ranks.number else track(blocks, "quantize", len(info.blocks) - done):
            pass
        solver.finish(list(info.linears))
        if info.tied and not ranks.number:
            task.parts.save("head", Part())


def _resume(model: StreamedModel, solver: BlockSolver, lanes: list[SolverLane], work: Path, ranks: Ranks) -> int:
    """Returns the number of blocks that the lanes will skip."""
    snapshots, passed = read_snapshots(model, len(lanes), work)
    finished = [own for block in passed for own in model.linears_in(block)]
    if len(set(ranks.gathered(len(passed)))) > 1:
        return 0
    if not (snapshots and solver.take_saved([*finished, *([] if model.info.tied else [model.info.embedding])])):
        return 0
    for lane, snapshot in zip(lanes, snapshots, strict=True):
        lane.snapshot = snapshot
    return len(passed)


def _solve_blocks(
    solver: BlockSolver, lanes: list[SolverLane], sources: list[SolverLane], workers: Workers, task: Task
) -> Iterator[str]:
    every, saved_at = [*lanes, *sources], time.monotonic()
    size = 4 * task.model.info.hidden_size * sum(lane.tokens.numel() for lane in every)
    interval = min(
        (size - _ALWAYS_SAVED) / _SAVED_A_SECOND, _LONGEST_UNSAVED
    )  # so that saving takes little of the time
    with steps_of(every, workers, task.work) as steps:
        for step in steps:
            if block := step.ended_block:
                solver.note_range(own for lane in lanes for own in tensors_in(lane.taken().result)[:1])
                is_due = time.monotonic() - saved_at > interval
                if solver.finish(lanes[0].model.linears_in(block)) and workers.ranks.gathered(is_due)[0]:
                    task.parts.wait()
                    save_snapshots(every, task.work)
                    saved_at = time.monotonic()
                yield block
            else:
                here = set(step.lanes)
                waiting = Waiting(
                    [own for own in lanes if own in here], [own for own in sources if own in here], workers
                )
                step.released.update(solver.solve_group(step.linears, waiting))


def _refuse_huge_weights(task: Task) -> None:
    """Now, not when their block comes up."""
    solved = [own for own in task.model.info.linears if own.name in task.formats]
    for own, amax in zip(
        solved, pool(task.threads).map(lambda own: amax_of(task.model, own.weight), solved), strict=True
    ):
        if amax > task.formats[own.name].largest:
            raise too_large(own)


def _choose_formats(
    task: Task, model: StreamedModel, structure: Structure, samples: Array, workers: Workers
) -> tuple[dict[str, Format], dict[str, Json]]:
    """Each matrix's format, and what the report says of the choice."""
    if task.budget is None:
        return apply_ratio(task.model, task.formats, task.options["ratio"], task.threads), {}
    kept = task.work / "budget.json"
    try:
        stored = read_json(kept)
    except QpipeError:  # not there yet, or damaged
        measured = expected_losses(task, model, structure, samples, workers)
        chosen = spend(model.info, task.budget, measured or losses_without_data(task))
        losses = {name: float(f"{measured[name][fmt]:.3g}") if measured else None for name, fmt in chosen.items()}
        write_json(kept, {name: [fmt.record(), losses[name]] for name, fmt in chosen.items()})
        stored = read_json(kept)
    formats = {name: format_of(record) for name, (record, _) in stored.items()}
    return formats, {name: {"sensitivity": loss} for name, (_, loss) in stored.items()}
