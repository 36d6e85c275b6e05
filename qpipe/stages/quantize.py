"""Codes, scales and folded tensors, one file a block. It knows grids, not targets."""

from qpipe.config.typed import build
from qpipe.quantization.budget import Budget
from qpipe.quantization.grid import Grid
from qpipe.quantization.methods import Task, load_method
from qpipe.quantization.store import PartWriter, QuantizedModel
from qpipe.stages import Stage


def run(stage: Stage) -> None:
    grids = {name: Grid(**grid) for name, grid in stage.inputs["grids"].items()}
    budget = build(Budget, stage.inputs["budget"]) if stage.inputs["budget"] else None
    parts, calibration = PartWriter(stage.out, stage.saved), stage.root / "calibrate"
    task = Task(stage.model(), grids, stage.inputs["options"], calibration, parts, stage.threads, stage.work, budget)
    load_method(stage.inputs["method"]).run(task)
    parts.wait()
    if stage.inputs["ranges"]:
        from qpipe.quantization.ranges import measure_ranges

        measure_ranges(task, QuantizedModel(task.model, stage.out))
        parts.wait()
