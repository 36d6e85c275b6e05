"""Static scales need the peaks of each layer's inputs, and of the keys and values.

They are measured on the quantized model, so they hold whatever the method folded into it.
"""

import math
import threading
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor, nn

from qpipe.arch.block import Block
from qpipe.arch.spec import ModelSpec
from qpipe.arch.stream import Stream
from qpipe.checkpoint.tensors import map_file
from qpipe.errors import refusal
from qpipe.quantization.methods import TOKENS_FILE, Task
from qpipe.quantization.solver.streams import buffer
from qpipe.quantization.solver.workers import Workers, open_workers
from qpipe.quantization.store import Part, QuantizedModel
from qpipe.support.progress import track

PART = "ranges"


def measure_ranges(task: Task, model: QuantizedModel) -> None:
    """Saves `M.input_peak` for each linear layer M, and `B.k_peak` and `B.v_peak` for each block B."""
    if task.parts.has(PART):
        return
    spec, tokens, peaks = model.spec, map_file(task.calibration / TOKENS_FILE)["tokens"], dict[str, float]()
    with open_workers(task.threads, task.options.get("gpu") is not None) as workers:
        stream = Stream(model.source, model, workers.device)
        hidden = buffer((*tokens.shape, spec.hidden_size), task.work / "ranges.spill")
        for window in range(len(tokens)):
            hidden[window] = stream.embed(tokens[window : window + 1])[0]
        for index in track(range(spec.num_layers), "quantize: ranges"):
            with stream.block(index, tokens.shape[1]) as block:
                peaks |= _named(spec, index, _watch(block, hidden, workers))
    if broken := [name for name, peak in peaks.items() if not math.isfinite(peak)]:
        cause = f"the activations overflow float32 at {broken[0].rpartition('.')[0]}."
        raise refusal(cause, "check that the checkpoint generates text in transformers.")
    task.parts.save(PART, Part({name: np.array([peak], np.float32) for name, peak in peaks.items()}))


def _watch(block: Block, hidden: Tensor, workers: Workers) -> dict[str, float]:
    """Takes `hidden` through the block, in place. The peaks are by role, with "k" and "v"."""
    peaks, lock = dict[str, float](), threading.Lock()

    def record(key: str, values: Tensor) -> Tensor:
        peak = float(values.abs().max().nan_to_num(math.inf, math.inf))
        with lock:
            peaks[key] = max(peak, peaks.get(key, 0))
        return values

    def hook(keep: Callable[[Tensor], Tensor], _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        keep(inputs[0])

    def advance(window: int) -> None:
        hidden[window] = block(hidden[window].to(workers.device))

    block.attention.cached = record
    for role, layer in block.linears.items():
        layer.register_forward_pre_hook(partial(hook, partial(record, role)))
    workers.map(advance, range(len(hidden)))
    return peaks


def _named(spec: ModelSpec, index: int, peaks: dict[str, float]) -> dict[str, float]:
    """Runtimes use one input scale for a layer of all the experts, so one that got no token has a scale too."""
    matrices = [module for module in spec.block(index).values() if module.is_matrix]
    by_kind: dict[str, float] = {}
    for module in matrices:
        by_kind[module.kind] = max(by_kind.get(module.kind, 0), peaks.get(module.role, 0))
    named = {f"{module.name}.input_peak": by_kind[module.kind] for module in matrices}
    return named | {f"{spec.block_name(index)}.{part}_peak": peaks[part] for part in "kv"}
