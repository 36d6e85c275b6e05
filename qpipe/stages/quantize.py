"""Codes, scales and folded tensors, one file a block. It knows formats, not targets."""

from qpipe.formats import format_of
from qpipe.solver.budget import budget_of
from qpipe.solver.methods import Method, Task, load_method
from qpipe.solver.store import PartWriter, QuantizedModel
from qpipe.stages import Stage
from qpipe.support.files import Json


def run(stage: Stage) -> None:
    formats = {name: format_of(record) for name, record in stage.inputs["formats"].items()}
    budget = budget_of(stage.inputs["budget"]) if stage.inputs["budget"] else None
    parts, calibration = PartWriter(stage.out, stage.saved), stage.root / "calibrate"
    task = Task(stage.model(), formats, stage.inputs["options"], calibration, parts, stage.threads, stage.work, budget)
    method = load_method(stage.inputs["method"])
    if stage.inputs["normal"]:
        _with_normal(method, task, stage.inputs["normal"])
    else:
        method.run(task)
    parts.wait()
    if stage.inputs["ranges"]:
        _measure(task, stage.inputs["kv_cache"])


def _with_normal(method: Method, task: Task, options: Json) -> None:
    from qpipe.stages.choosing import run_both

    run_both(method, task, options)


def _measure(task: Task, kv_cache: bool) -> None:
    from qpipe.solver.ranges import measure_ranges

    measure_ranges(task, QuantizedModel(task.model, task.parts.folder), kv_cache)
    task.parts.wait()
