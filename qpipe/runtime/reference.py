"""Reference logits from the streaming forward pass: the source model, or a quantized one with its weights widened."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from qpipe.arch.block import Block
from qpipe.arch.model import FloatModel
from qpipe.arch.spec import ModelSpec, Module
from qpipe.arch.stream import Stream
from qpipe.checkpoint.saving import save_tensors
from qpipe.checkpoint.tensors import Array, map_file
from qpipe.errors import QpipeError
from qpipe.quantization.store import ACTIVATION_LEVELS, QuantizedModel
from qpipe.support.files import locked
from qpipe.support.progress import track

Prepare = Callable[[Block, int], None]


class Reference:
    """Holds the last hidden states of some windows, and gives one window's logits at a time."""

    def __init__(self, stream: Stream, normed: Tensor) -> None:
        self._stream, self._normed = stream, normed

    def logits(self, window: int) -> Array:
        return self._stream.logits(self._normed[window]).numpy()


def source_reference(model: FloatModel, tokens: Array, memo: Path) -> Reference:
    """The source's outputs. `memo` keeps them, so the builds of one model share one pass."""
    stream = Stream(model)
    with locked(memo.with_suffix(".lock")):
        try:
            return Reference(stream, torch.tensor(map_file(memo)["normed"]))
        except QpipeError:  # not there yet, or damaged
            normed = forward(stream, tokens, "verify: source model")
            save_tensors(memo, {"normed": normed.numpy()})
            return Reference(stream, normed)


def dequantized_reference(model: QuantizedModel, tokens: Array, round_activations: bool) -> Reference:
    stream, prepare = Stream(model.source, model), partial(_transform_inputs, model, round_activations)
    return Reference(stream, forward(stream, tokens, "verify: dequantized model", prepare))


def rounded_logits(model: QuantizedModel, window: Array, rounded: Callable[[Module, Tensor], Tensor]) -> Array:
    """The dequantized model's, with each matrix's inputs rounded as a runtime's kernels do it."""
    stream, spec = Stream(model.source, model), model.spec
    normed = forward(stream, window[None], "verify: rounded activations", partial(round_inputs, spec, rounded))
    return stream.logits(rounded(spec.head, normed[0])).numpy()


def round_inputs(spec: ModelSpec, rounded: Callable[[Module, Tensor], Tensor], block: Block, index: int) -> None:
    def hook(module: Module, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return rounded(module, inputs[0])

    for role, layer in block.linears.items():
        layer.register_forward_pre_hook(partial(hook, spec.block(index)[role]))


def forward(stream: Stream, tokens: Array, label: str, prepare: Prepare | None = None) -> Tensor:
    """The head's inputs for some windows. `prepare` may hook into each block."""
    hidden = stream.embed(tokens)
    for index in track(range(stream.spec.num_layers), label):
        with stream.block(index, tokens.shape[1]) as block:
            if prepare:
                prepare(block, index)
            for window in range(len(hidden)):
                hidden[window] = block(hidden[window])
    return stream.final_norm(hidden)


def greedy(
    stream: Stream, prompt: list[int], count: int, guess: list[int], prepare: Prepare | None = None
) -> list[int]:
    """The likeliest tokens after a prompt. A pass settles one, and as many more as were guessed right."""
    count = max(1, min(count, stream.spec.max_positions - len(prompt)))
    tokens, settled = [*guess, *[prompt[-1]] * count][:count], 0
    while settled < count:
        normed = forward(stream, np.array([prompt + tokens[:-1]]), "verify: sample", prepare)[
            0, len(prompt) - 1 + settled :
        ]
        guessed, tokens[settled:] = tokens[settled:], stream.logits(normed).argmax(1).tolist()
        settled += next((at + 1 for at, own in enumerate(guessed) if own != tokens[settled + at]), count)
    return tokens


def _transform_inputs(model: QuantizedModel, round_activations: bool, block: Block, index: int) -> None:
    for role, module in model.spec.block(index).items():
        if module.is_matrix:
            scale = model.stored(f"{module.name}.input_scale")
            ends = model.stored(f"{module.name}.input_range") if round_activations else None
            block.linears[role].register_forward_pre_hook(partial(_transformed, scale, ends))


def _transformed(scale: Array | None, ends: Array | None, _: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
    inputs = arguments[0] if scale is None else arguments[0] * torch.tensor(scale)
    if ends is None:
        return inputs
    low, high = map(float, ends)
    step = (high - low) / (ACTIVATION_LEVELS - 1)
    return ((inputs.clamp(low, high) - low) / step).round() * step + low
