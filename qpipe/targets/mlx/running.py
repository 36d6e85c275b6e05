"""A build in mlx-lm."""

import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.generate import batch_generate, generate_step
from mlx_lm.utils import load_config, load_model

from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.tokenizer import ids_of
from qpipe.config.schema import BenchmarkSettings
from qpipe.errors import one_line
from qpipe.evaluate.runner import Question, TokenRunner
from qpipe.support import machine
from qpipe.support.files import Json
from qpipe.targets import timings
from qpipe.targets.mlx.accepts import installed
from qpipe.targets.trial import Opening


def place(asked: str = "gpu") -> str:
    """Makes that device the default, or the CPU if there is no other."""
    has_gpu = asked == "gpu" and mx.is_available(mx.gpu)
    mx.set_default_device(mx.gpu if has_gpu else mx.cpu)
    return "gpu" if has_gpu else "cpu"


def loaded(build: Path, in_float32: bool) -> Any:
    try:
        model = load_model(build)[0]
    except Exception as error:  # a class can raise anything
        raise RuntimeError(one_line(error)) from None
    if in_float32:
        model.set_dtype(mx.float32)
    return model


def _by_widening(layer: Any, inputs: Any) -> Any:
    sums = (
        inputs
        @ mx.dequantize(layer.weight, layer.scales, layer.get("biases"), layer.group_size, layer.bits, layer.mode).T
    )
    mx.eval(sums := sums + layer.bias if "bias" in layer else sums)  # so that one matrix at a time is in memory
    return sums


class _Linear(nn.QuantizedLinear):  # type: ignore[misc]
    __call__ = _by_widening


class _Embedding(nn.QuantizedEmbedding):  # type: ignore[misc]
    as_linear = _by_widening


def for_long_texts(model: Any) -> Any:
    """MLX's quantized products are hundreds of times slower on a CPU than its float ones, so there it widens first."""
    for layer in model.modules() if mx.default_device() == mx.cpu else ():
        layer.__class__ = {nn.QuantizedLinear: _Linear, nn.QuantizedEmbedding: _Embedding}.get(type(layer), type(layer))
    return model


def logits_of(model: Any, tokens: Array) -> Array:
    return np.array(model(mx.array(tokens.tolist())[None])[0].astype(mx.float32))


def generated(model: Any, prompt: list[int], count: int) -> Iterator[int]:
    """The likeliest tokens, through mlx-lm's own loop and cache."""
    return (int(token) for token, _ in generate_step(mx.array(prompt), model, max_tokens=count))


class MlxRunner(TokenRunner):
    """mlx-lm applies no penalty unless it is asked to."""

    def __init__(self, opening: Opening, in_float32: bool, where: str) -> None:
        tokenizer, model = opening.own_tokenizer(), for_long_texts(loaded(opening.build, in_float32))
        stops = ids_of(load_config(opening.build).get("eos_token_id")) or ids_of(tokenizer.eos_token_id)
        super().__init__(f"{installed()} on {where.upper()}", tokenizer, stops)
        self._model = model

    def logits(self, tokens: Array) -> Array:
        return logits_of(self._model, tokens)

    def generate(self, prompts: list[list[int]], questions: list[Question]) -> list[list[int]]:
        ends, limits = SimpleNamespace(eos_token_ids=self.stops, decode=str), [own.limit for own in questions]
        try:
            return batch_generate(self._model, ends, prompts, max_tokens=limits, return_token_ids=True).token_ids
        except Exception as error:  # a class can raise anything
            raise RuntimeError(one_line(error)) from None


def time_build(build: Path, settings: BenchmarkSettings, device: str, threads: int) -> Json:
    """A CPU gets one run, as it takes minutes."""
    where, start = place(device), time.perf_counter()
    model = loaded(build, in_float32=False)
    load_seconds = time.perf_counter() - start

    def run() -> tuple[float, float]:
        start, prompt = time.perf_counter(), list(range(1, 1 + settings.prompt_tokens))
        times = [time.perf_counter() for _ in generated(model, [own % 100 for own in prompt], settings.new_tokens)]
        return times[0] - start, (len(times) - 1) / (times[-1] - times[0])

    runs = [run() for _ in range(settings.runs + 1)][1:] if where == "gpu" else [run()]
    memory = mx.get_peak_memory() if where == "gpu" else machine.peak_memory()
    mode = timings.mode(load_seconds, runs, memory)
    return timings.figures(where, threads, settings, {"default": mode}) | {"runs": len(runs)}
