"""Codes, scales and folded tensors, one file a block. It knows grids, not targets."""

from qpipe.quantization.grid import Grid
from qpipe.quantization.methods import Task, load_method
from qpipe.quantization.store import PartWriter
from qpipe.stages import Stage


def run(stage: Stage) -> None:
    grids = {name: Grid(**grid) for name, grid in stage.inputs["grids"].items()}
    parts = PartWriter(stage.out, stage.saved)
    task = Task(stage.model(), grids, stage.inputs["options"], stage.root / "calibrate", parts, stage.threads)
    load_method(stage.inputs["method"]).run(task)
    parts.wait()
