"""Reference logits from the streaming forward pass: the source model, or a quantized one with its weights widened."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from qpipe.arch.block import Block
from qpipe.arch.model import FloatModel
from qpipe.arch.spec import Module
from qpipe.arch.stream import Stream
from qpipe.checkpoint.saving import save_tensors
from qpipe.checkpoint.tensors import Array, map_file
from qpipe.errors import QpipeError
from qpipe.quantization.store import ACTIVATION_LEVELS, QuantizedModel
from qpipe.support.files import locked
from qpipe.support.progress import track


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
            normed = _forward(stream, tokens, "verify: source model")
            save_tensors(memo, {"normed": normed.numpy()})
            return Reference(stream, normed)


def dequantized_reference(model: QuantizedModel, tokens: Array, round_activations: bool) -> Reference:
    stream = Stream(model.source, model)
    return Reference(stream, _forward(stream, tokens, "verify: dequantized model", model, round_activations))


def rounded_logits(model: QuantizedModel, window: Array, rounded: Callable[[Module, Tensor], Tensor]) -> Array:
    """The dequantized model's, with each matrix's inputs rounded as a runtime's kernels do it."""
    stream, spec = Stream(model.source, model), model.spec

    def hook(module: Module, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return rounded(module, inputs[0])

    hidden = stream.embed(window[None])[0]
    for index in track(range(spec.num_layers), "verify: rounded activations"):
        with stream.block(index, len(window)) as block:
            for role, layer in block.linears.items():
                layer.register_forward_pre_hook(partial(hook, spec.block(index)[role]))
            hidden = block(hidden)
    return stream.logits(rounded(spec.head, stream.final_norm(hidden))).numpy()


def _forward(
    stream: Stream, tokens: Array, label: str, model: QuantizedModel | None = None, round_activations: bool = False
) -> Tensor:
    hidden = stream.embed(tokens)
    for index in track(range(stream.spec.num_layers), label):
        with stream.block(index, tokens.shape[1]) as block:
            if model:
                _transform_inputs(block, model, index, round_activations)
            for window in range(len(hidden)):
                hidden[window] = block(hidden[window])
    return stream.final_norm(hidden)


def _transform_inputs(block: Block, model: QuantizedModel, index: int, round_activations: bool) -> None:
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
