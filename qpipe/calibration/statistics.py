"""The float model's activations, channel by channel, at the input of every linear layer in the blocks."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from qpipe.arch.model import FloatModel
from qpipe.arch.spec import LINEAR_ROLES, block_part
from qpipe.arch.stream import Block, Stream
from qpipe.checkpoint.saving import save_tensors
from qpipe.checkpoint.tensors import Array, map_file
from qpipe.errors import refusal
from qpipe.support.progress import track


def collect_statistics(model: FloatModel, tokens: Array, out: Path, work: Path, threads: int) -> None:
    """Write one file a block: for each layer, its inputs' [lowest, highest, mean square] by channel.

    A window runs on one thread and windows are summed in order, so the bytes do not depend on `threads`.
    The hidden states after the last finished block are kept in `work`, for resuming.
    """
    torch.set_num_threads(1)
    stream, count = Stream(model), model.spec.num_layers

    def state(index: int) -> Path:
        return work / f"before-{block_part(index)}.safetensors"

    first = next((index for index in range(count, 0, -1) if state(index).exists()), 0)
    hidden = torch.tensor(map_file(state(first))["hidden"]) if first else stream.embed(tokens)
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for index in track(range(first, count), "calibrate"):
            modules = model.spec.block(index)
            with stream.block(index, tokens.shape[1]) as block:
                found = _watch(block, hidden, pool)
            for role, values in found.items():
                if not np.isfinite(values).all():
                    cause = f"the inputs of {modules[role].name} overflow float32 in the source model."
                    raise refusal(cause, "check that the checkpoint generates text in transformers.")
            save_tensors(out / f"{block_part(index)}.safetensors", {modules[r].name: v for r, v in found.items()})
            save_tensors(state(index + 1), {"hidden": hidden.numpy()})
            state(index).unlink(missing_ok=True)


def _watch(block: Block, hidden: Tensor, pool: ThreadPoolExecutor) -> dict[str, Array]:
    """Advance `hidden` through the block, in place."""
    local = threading.local()

    def record(role: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs = arguments[0][0]  # [length, channels]
        # The first token's activations can be a thousand times the rest. They set the range but not the mean square.
        local.seen[role] = torch.stack([inputs.amin(0), inputs.amax(0), inputs[1:].square().mean(0)]).numpy()

    def run(window: int) -> dict[str, Array]:
        local.seen = {}
        hidden[window] = block(hidden[window])
        return local.seen

    hooks = [block.roles[role].register_forward_pre_hook(partial(record, role)) for role in LINEAR_ROLES]
    try:
        windows = list(pool.map(run, range(len(hidden))))
    finally:
        for hook in hooks:
            hook.remove()
    reductions: tuple[Callable[..., Array], ...] = (np.min, np.max, np.mean)
    return {
        role: np.stack([reduce([seen[role][row] for seen in windows], axis=0) for row, reduce in enumerate(reductions)])
        for role in LINEAR_ROLES
    }
