"""The float model's activations, channel by channel, at the input of every linear layer in the blocks."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from qpipe.arch.block import Block
from qpipe.arch.model import FloatModel
from qpipe.arch.spec import block_part
from qpipe.arch.stream import Stream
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
                found, unreached = _watch(block, hidden, pool)
            for role, values in found.items():
                if not np.isfinite(values).all():
                    cause = f"the inputs of {modules[role].name} overflow float32 in the source model."
                    raise refusal(cause, "check that the checkpoint generates text in transformers.")
            by_name = {modules[role].name: values for role, values in found.items()}
            facts = {"unreached": [modules[role].name for role in unreached]}
            save_tensors(out / f"{block_part(index)}.safetensors", by_name, facts)
            save_tensors(state(index + 1), {"hidden": hidden.numpy()})
            state(index).unlink(missing_ok=True)


def _watch(block: Block, hidden: Tensor, pool: ThreadPoolExecutor) -> tuple[dict[str, Array], list[str]]:
    """Advance `hidden` through the block, in place. Also returns the layers of experts that got no token."""
    local, routed = threading.local(), list[Tensor]()

    def record(role: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs = arguments[0]  # [tokens, channels]
        # The first token's activations can be a thousand times the rest. They set the range but not the mean square.
        usual = inputs[1:] if len(inputs) > 1 else inputs
        local.seen[role] = torch.stack([inputs.amin(0), inputs.amax(0), usual.square().mean(0)]).numpy()
        if role == "router" and local.window == 0:
            routed.append(inputs)

    def run(window: int) -> dict[str, Array]:
        local.seen, local.window = {}, window
        hidden[window] = block(hidden[window])
        return local.seen

    for role, layer in block.linears.items():
        layer.register_forward_pre_hook(partial(record, role))
    windows = list(pool.map(run, range(len(hidden))))
    experts = [expert for step in block.steps for branch in step for expert in branch.experts]
    idle = [expert for expert in experts if not any(expert.writer in seen for seen in windows)]
    local.seen = {}
    for expert in idle:  # their ranges come from tokens that were not routed to them
        block.write(expert, block.inner(expert, routed[0]))
    reductions: tuple[Callable[..., Array], ...] = (np.min, np.max, np.mean)
    found = {}
    for role in block.linears:
        own = [seen[role] for seen in (*windows, local.seen) if role in seen]
        found[role] = np.stack([reduce([seen[row] for seen in own], axis=0) for row, reduce in enumerate(reductions)])
    found |= {role: found["router"] for expert in experts for role in expert.readers}  # one norm feeds them all
    return found, [role for expert in idle for role in (*expert.readers, expert.writer)]
