"""`quant.method=imatrix`: each group's search weighs a column's error by the mean square of its input."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.tensors import map_file
from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings, failure
from qpipe.quantization.importance import damped, without_data
from qpipe.quantization.methods import TOKENS_FILE, Cost, Needs, Task, rtn
from qpipe.quantization.store import Part
from qpipe.support.files import Json
from qpipe.support.hashing import file_hash
from qpipe.support.progress import track
from qpipe.targets.gguf.imatrix import read_imatrix

LIBRARIES = ("numba",)


def check(quant: QuantSettings, findings: Findings) -> None:
    if not quant.block:
        findings.refuse("quant.method=imatrix is for GGUF's block types.", "use a recipe such as quant=q4_k_m.")


def options(quant: QuantSettings) -> Json:
    path = Path(quant.imatrix).expanduser().resolve() if quant.imatrix else None
    return {"file": str(path), "sha256": file_hash(path)} if path and path.is_file() else {}


def needs(quant: QuantSettings) -> Needs:
    return "nothing" if quant.imatrix else "statistics"


def cost(spec: ModelSpec, quant: QuantSettings, tokens: int, threads: int) -> Cost:
    return rtn.cost(spec, replace(quant, ratio=1), tokens, threads)


def run(task: Task) -> None:
    from qpipe.arch.finite import require_finite
    from qpipe.quantization.blocks.rounding import round_to_blocks

    model, given = task.model, {}
    windows: tuple[int, ...] = (1, 1)
    if task.options:
        require_finite(model, task.threads)
        given = read_imatrix(Path(task.options["file"]), model.spec, set(task.grids))
        if file_hash(Path(task.options["file"])) != task.options["sha256"]:
            raise failure(f"{task.options['file']} changed during the run.", "run the same command again.")
    else:
        windows = map_file(task.calibration / TOKENS_FILE)["tokens"].shape
    for name, modules in track([own for own in model.spec.parts().items() if not task.parts.has(own[0])], "quantize"):
        part, statistics = Part(), task.calibration / f"{name}.safetensors"
        measured = {key: rows[2] for key, rows in map_file(statistics).items()} if statistics.exists() else given
        for module in (module for module in modules if module.name in task.grids):
            own = measured.get(module.name)
            costs = without_data(model, module) if own is None else damped(own)
            rounded = round_to_blocks(model.rows(module.weight), task.grids[module.name], task.threads, costs)
            part.add(module, rounded.weight, rounded.error, **({} if own is None else {"windows": list(windows)}))
            part.tensors |= {} if own is None else {f"{module.name}.importance": own.astype(np.float32)}
        task.parts.save(name, part)
