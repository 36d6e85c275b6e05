"""Static scales need the amax of each layer's inputs, and of the keys and values.

They are measured on the quantized model, so they hold whatever the method folded into it.
"""

import math
import threading

import numpy as np
from torch import Tensor

from qpipe.checkpoint.tensors import map_file
from qpipe.errors import refusal
from qpipe.model.info import Linear
from qpipe.model.lockstep import Lane
from qpipe.model.opening import open_model
from qpipe.model.stream import Hooks, Weights
from qpipe.solver.lanes import all_batches, steps_of
from qpipe.solver.methods import TOKENS_FILE, Task
from qpipe.solver.store import Part, QuantizedModel
from qpipe.solver.workers import open_workers
from qpipe.support.progress import track

PART = "ranges"


def measure_ranges(task: Task, model: QuantizedModel, kv_cache: bool) -> None:
    """Saves `M.input_amax` for each linear layer M, and for a KV cache `B.k_amax` and `B.v_amax` for each block B."""
    if task.parts.has(PART):
        return
    info, found, lock = model.info, dict[tuple[int | None, str], float](), threading.Lock()

    def record(block: int | None, label: str, values: Tensor) -> Tensor:
        amax = float(values.abs().max().nan_to_num(math.inf, math.inf)) if values.numel() else 0
        with lock:
            found[block, label] = max(amax, found.get((block, label), 0))
        return values

    def of_inputs(linears: list[Linear], values: Tensor) -> Tensor:
        for own in linears:  # runtimes use one scale for a layer of all the experts
            record(own.block, own.label, values)
        return values

    with open_workers(task.threads, task.options.get("gpu") is not None) as workers:
        weights = Weights(open_model(model.source, workers.device), model.floats, math.inf)
        texts = all_batches(map_file(task.calibration / TOKENS_FILE)["tokens"], task.calibration, workers.device)
        lanes = [Lane(weights, batch, Hooks(of_inputs, record if kv_cache else None)) for batch in texts]
        with steps_of(lanes, workers, task.work) as steps:
            for _ in track((step for step in steps if step.ended_block), "quantize: ranges", len(info.blocks)):
                pass
    named = {f"{own.name}.input_amax": found.get((own.block, own.label), 0) for block in info.by_block for own in block}
    named |= {f"{name}.{part}_amax": found[at, part] for at, name in enumerate(info.blocks) for part in "kv" * kv_cache}
    if broken := [name for name, amax in named.items() if not math.isfinite(amax)]:
        cause = f"the activations overflow float32 at {broken[0].rpartition('.')[0]}."
        raise refusal(cause, "check that the checkpoint generates text in transformers.")
    task.parts.save(PART, Part({name: np.array([amax], np.float32) for name, amax in named.items()}))
