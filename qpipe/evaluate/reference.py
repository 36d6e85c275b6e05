"""Reference logits from the model's own forward: on the source's weights, or on a quantized model's, widened."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qpipe.checkpoint.saving import is_sound, save_tensors
from qpipe.checkpoint.tensors import Array, map_file
from qpipe.model.info import Linear, ModelInfo
from qpipe.model.network import BlockCall, Matmul
from qpipe.model.opening import CPU, open_model
from qpipe.model.source import SourceModel
from qpipe.model.stream import Floats, Hooks, StreamedPass, Weights
from qpipe.runtime.greedy import greedy_tokens
from qpipe.solver.store import ACTIVATION_LEVELS, QuantizedModel
from qpipe.support.files import locked
from qpipe.support.progress import track

_TOKENS_A_PASS, _HELD_BYTES = 2048, 0.7e9
opened = lru_cache(1)(open_model)


class _AtHead(BaseException):
    """Ends a pass, past any `except Exception` in the model's code."""


class _ToHead(StreamedPass):
    """`progress` is advanced with each block."""

    def __init__(self, weights: Weights, hooks: Hooks | None, progress: Iterator[Any]) -> None:
        super().__init__(weights, hooks)
        self._progress, self.found = progress, list[Tensor]()

    def through(self, call: BlockCall) -> Any:
        next(self._progress, None)
        return call.run()

    def matmul(self, call: Matmul) -> Tensor:
        if self.is_head(call):
            self.found.append(call.inputs)
            raise _AtHead
        return super().matmul(call)


class _FromHead(StreamedPass):
    """The model's own code makes logits of the head's outputs, so it is run up to there, with no other matmul done."""

    def __init__(self, weights: Weights, hooks: Hooks | None, inputs: Tensor) -> None:
        super().__init__(weights, hooks)
        self._inputs = inputs

    def matmul(self, call: Matmul) -> Tensor:
        if not self.is_head(call):
            return call.inputs.new_zeros(*call.inputs.shape[:-1], call.width)
        call.inputs = self._inputs
        return super().matmul(call)


class Streamed:
    """A model on some weights. One matrix is in memory at a time."""

    def __init__(
        self,
        source: SourceModel,
        floats: Floats | None = None,
        hooks: Hooks | None = None,
        device: torch.device = CPU,
        is_shared: bool = True,
    ) -> None:
        model = opened(source) if is_shared and device == CPU else open_model(source, device)
        self.module: Any = model.module
        self.info, self._weights, self._hooks = source.info, Weights(model, floats or source.floats), hooks

    @torch.no_grad()
    def head_inputs(self, tokens: Array, label: str) -> Tensor:
        batches = torch.tensor(tokens).split(max(1, _TOKENS_A_PASS // tokens.shape[1]))
        progress = track(range(len(batches) * len(self.info.blocks)), label)
        own = _ToHead(self._weights, self._hooks, progress)
        for batch in batches:
            with suppress(_AtHead):
                own.forward(batch)
        list(progress)
        return torch.cat(own.found)

    @torch.no_grad()
    def logits(self, head_inputs: Tensor) -> Array:
        """Of one sample: [length, vocab]."""
        tokens = torch.full((1, 2), self.info.vocab_size // 2)
        return _FromHead(self._weights, self._hooks, head_inputs[None]).forward(tokens)[0].cpu().numpy()

    def run(self, tokens: Array, label: str) -> "Reference":
        return Reference(self, self.head_inputs(tokens, label))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Meanwhile `module` can be called."""
        own = StreamedPass(self._weights, self._hooks)
        with own.active(), own.intercepting():
            yield

    def generate(self, prompt: list[int], count: int) -> list[int]:
        """Greedy tokens by the class's own `generate`, with its cache."""
        with self.running():
            return greedy_tokens(self.module, prompt, count)


class Reference:
    """Holds the head's inputs for some samples, and gives one sample's logits at a time."""

    def __init__(self, model: Streamed, head_inputs: Tensor) -> None:
        self._model, self._head_inputs = model, head_inputs

    def logits(self, sample: int) -> Array:
        return self._model.logits(self._head_inputs[sample])


@contextmanager
def holding(floats: Callable[..., Array], info: ModelInfo) -> Iterator[Callable[..., Array]]:
    """A small model's weights are kept meanwhile: for a short text, widening one takes longer than using it."""
    held, is_open = dict[tuple[object, ...], Array](), 4 * info.parameters <= _HELD_BYTES

    def read(name: str, rows: Array | slice = slice(None)) -> Array:
        if not (is_open and isinstance(rows, slice)):
            return floats(name, rows)
        if (key := (name, rows.start, rows.stop, rows.step)) not in held:
            held[key] = floats(name, rows)
        return held[key]

    try:
        yield read
    finally:
        is_open = False
        held.clear()


def source_reference(source: SourceModel, floats: Floats, tokens: Array, memo: Path) -> Reference:
    """The source's outputs. `memo` keeps them, so the builds of one model share one pass."""
    model = Streamed(source, floats)
    with locked(memo.with_suffix(".lock")):
        if is_sound(memo):
            return Reference(model, torch.tensor(map_file(memo)["head_inputs"]))
        found = model.head_inputs(tokens, "verify: source model")
        save_tensors(memo, {"head_inputs": found.numpy()})
        return Reference(model, found)


def dequantized_reference(model: QuantizedModel, tokens: Array, round_activations: bool) -> Reference:
    hooks = Hooks(partial(_transformed, model, round_activations))
    return Streamed(model.source, model.floats, hooks).run(tokens, "verify: dequantized model")


def _transformed(model: QuantizedModel, round_activations: bool, linears: list[Linear], inputs: Tensor) -> Tensor:
    scale, ends = (model.stored(f"{linears[0].name}.{key}") for key in ("input_scale", "input_range"))
    inputs = inputs if scale is None else inputs * torch.tensor(scale)
    if ends is None or not round_activations:
        return inputs
    low, high = map(float, ends)
    step = (high - low) / (ACTIVATION_LEVELS - 1)
    return ((inputs.clamp(low, high) - low) / step).round() * step + low
