"""Takes the solver through a model, from where an interrupted run stopped."""

import math
from dataclasses import asdict

import numpy as np
import torch

from qpipe.arch.finite import peak_of
from qpipe.arch.spec import block_part
from qpipe.arch.stream import Stream
from qpipe.checkpoint.tensors import Array, map_file
from qpipe.quantization.allocation import apply_ratio
from qpipe.quantization.budget import spend
from qpipe.quantization.grid import Grid
from qpipe.quantization.methods import TOKENS_FILE, Task
from qpipe.quantization.solver.blocks import BlockSolver
from qpipe.quantization.solver.costs import inner_width
from qpipe.quantization.solver.ends import solve_embedding, solve_head
from qpipe.quantization.solver.observing import Observer
from qpipe.quantization.solver.sensitivity import expected_losses, losses_without_data
from qpipe.quantization.solver.streams import Streams
from qpipe.quantization.solver.techniques import Techniques
from qpipe.quantization.solver.workers import Workers, open_workers
from qpipe.quantization.store import Part, too_large
from qpipe.support.files import Json, read_json, write_json
from qpipe.support.progress import track


def spread_out(windows: Array) -> Array:
    """In bit-reversed order, so that any leading share of them is evenly spaced over the text."""
    return windows[sorted(range(len(windows)), key=lambda index: f"{index:032b}"[::-1])]


def run_solver(task: Task) -> None:
    model, spec, use = task.model, task.model.spec, Techniques(**task.options["techniques"])
    _refuse_huge_weights(task)
    windows = spread_out(map_file(task.calibration / TOKENS_FILE)["tokens"])
    length = windows.shape[1]
    with open_workers(task.threads, task.options["gpu"] is not None) as workers:
        stream = Stream(model, device=workers.device)
        grids, facts = _choose_grids(task, stream, windows, use, workers)

        def save(name: str, part: Part) -> None:
            task.parts.save(
                name, Part(part.tensors, {key: own | facts.get(key, {}) for key, own in part.layers.items()})
            )

        followed = math.ceil(use.correction * length) * len(windows)
        streams = Streams(windows.size, followed, spec.hidden_size, inner_width(spec), task.work)
        observer, done = Observer(streams, length, use, workers), streams.restore()
        if not (done and all(task.parts.has(block_part(index)) for index in range(done))):
            done, embedding = 0, _start(task, stream, windows, grids, observer)
            if not spec.tied:
                save("embedding", embedding)
        for index in track(range(done, spec.num_layers), "quantize"):
            with stream.block(index, length) as block:
                save(block_part(index), BlockSolver(model, index, block, grids, observer).run())
            task.parts.wait()
            streams.save(index + 1)
        head = solve_head(model, stream, grids[spec.head.name], observer) if spec.head.name in grids else Part()
        if spec.tied:
            save("embedding", head)
        save("head", Part() if spec.tied else head)


def _refuse_huge_weights(task: Task) -> None:
    """Now, not when their block comes up."""
    for module in task.model.spec.matrices():
        grid = task.grids.get(module.name)
        if grid and peak_of(task.model, module.weight) > grid.largest:
            raise too_large(module)


def _choose_grids(
    task: Task, stream: Stream, windows: Array, use: Techniques, workers: Workers
) -> tuple[dict[str, Grid], dict[str, Json]]:
    """Each matrix's grid, and what the report says of the choice."""
    if task.budget is None:
        return apply_ratio(task.model, task.grids, task.options["ratio"], task.threads), {}
    kept = task.work / "budget.json"
    if not kept.exists():
        measured = expected_losses(task, stream, windows, use, workers)
        chosen = spend(task.model.spec, task.budget, measured or losses_without_data(task))
        losses = {name: float(f"{measured[name][grid]:.3g}") if measured else None for name, grid in chosen.items()}
        write_json(kept, {name: [asdict(grid), losses[name]] for name, grid in chosen.items()})
    stored = read_json(kept)
    grids = {name: Grid(**grid) for name, (grid, _) in stored.items()}
    return grids, {name: {"sensitivity": loss} for name, (_, loss) in stored.items()}


def _start(task: Task, stream: Stream, windows: Array, grids: dict[str, Grid], observer: Observer) -> Part:
    """Fills the streams, and returns the embedding unless it has to wait for the head's inputs."""
    module, streams, part, solved = task.model.spec.embedding, observer.streams, Part(), None
    if module.name in grids and not task.model.spec.tied:
        part, solved = solve_embedding(task.model, grids[module.name], observer)
    tokens = np.asarray(windows).reshape(-1)

    def entered(places: Array, quantized: bool) -> torch.Tensor:
        rows = (
            solved.floats(tokens[places]) if solved and quantized else task.model.floats(module.weight, tokens[places])
        )
        return stream.enter(torch.from_numpy(rows), places % observer.length)

    def fill(window: slice) -> None:
        streams.quantized[window] = entered(np.arange(window.start, window.stop), quantized=True)

    def fill_source(window: slice) -> None:
        streams.source[window] = entered(observer.places[window].numpy(), quantized=False)

    observer.each_window(fill, streams.quantized)
    observer.each_window(fill_source, streams.source)
    return part
