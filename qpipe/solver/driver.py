"""Takes the solver through a model, from where an interrupted run stopped."""

import math
from collections.abc import Iterator

from qpipe.checkpoint.tensors import Array
from qpipe.errors import QpipeError
from qpipe.formats import Format, format_of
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
from qpipe.solver.inputs import SolverLane, Waiting
from qpipe.solver.lanes import all_batches, steps_of, text_samples
from qpipe.solver.methods import Task
from qpipe.solver.products import linear
from qpipe.solver.sensitivity import expected_losses, losses_without_data
from qpipe.solver.store import Part, too_large
from qpipe.solver.workers import Workers, open_workers
from qpipe.support.files import Json, read_json, write_json
from qpipe.support.progress import track


def run_solver(task: Task) -> None:
    _refuse_huge_weights(task)
    samples, info = text_samples(task.calibration), task.model.info
    with open_workers(task.threads, task.options["gpu"] is not None) as workers:
        model = open_model(task.model, workers.device)
        structure = find_structure(model)
        solver = BlockSolver(task, structure, *_choose_formats(task, model, structure, samples, workers), workers)
        texts = all_batches(samples, task.calibration, workers.device)
        followed = texts[: math.ceil(task.options["techniques"]["correction"] * len(texts))]
        lanes, sources = (
            [SolverLane(weights, batch, structure.outputs) for batch in own]
            for weights, own in (
                (Weights(model, solver.floats, math.inf, linear), texts),
                (Weights(model, task.model.floats, math.inf, linear), followed),
            )
        )
        done = _resume(model, solver, [*lanes, *sources], task)
        if not (done or info.tied):
            solver.solve_embedding()
        for _ in track(_solve_blocks(solver, lanes, sources, workers, task), "quantize", len(info.blocks) - done):
            pass
        solver.finish(list(info.linears))
        if info.tied:
            task.parts.save("head", Part())


def _resume(model: StreamedModel, solver: BlockSolver, lanes: list[SolverLane], task: Task) -> int:
    """Returns the number of blocks that the lanes will skip."""
    snapshots, passed = read_snapshots(model, len(lanes), task.work)
    finished = [own for block in passed for own in model.linears_in(block)]
    if not (snapshots and solver.take_saved([*finished, *([] if model.info.tied else [model.info.embedding])])):
        return 0
    for lane, snapshot in zip(lanes, snapshots, strict=True):
        lane.snapshot = snapshot
    return len(passed)


def _solve_blocks(
    solver: BlockSolver, lanes: list[SolverLane], sources: list[SolverLane], workers: Workers, task: Task
) -> Iterator[str]:
    every = [*lanes, *sources]
    with steps_of(every, workers, task.work) as steps:
        for step in steps:
            if block := step.ended_block:
                solver.note_range(own for lane in lanes for own in tensors_in(lane.taken().result)[:1])
                if solver.finish(lanes[0].model.linears_in(block)):
                    save_snapshots(every, task.work)
                yield block
            else:
                here = set(step.lanes)
                waiting = Waiting(
                    [own for own in lanes if own in here], [own for own in sources if own in here], workers
                )
                step.released.update(solver.solve_group(step.linears, waiting))


def _refuse_huge_weights(task: Task) -> None:
    """Now, not when their block comes up."""
    for own in task.model.info.linears:
        if (fmt := task.formats.get(own.name)) and amax_of(task.model, own.weight) > fmt.largest:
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
