"""Runs the written files with their rounding emulated, and in TensorRT-LLM too where that can be done."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from qpipe.arch.block import Block
from qpipe.arch.spec import Module
from qpipe.arch.stream import Stream
from qpipe.checkpoint.tensors import Array
from qpipe.errors import some_of
from qpipe.runtime.loading import from_quantized
from qpipe.runtime.products import rounded
from qpipe.runtime.reference import Prepare, forward, greedy, round_inputs
from qpipe.runtime.scoring import Scores, log_probabilities, usual_upset
from qpipe.support.files import Json
from qpipe.targets import SAMPLE_PROMPT, Check, Outcome, Trial, failing_as
from qpipe.targets._transformers.verification import NEW_TOKENS, TIE_SLACK, agreement, logits_of, tokenizer_check
from qpipe.targets.tensorrt_llm import classic, engine, scales, unified

EMULATION = "an emulation on the CPU, not in TensorRT-LLM"
AT_SCALE_ONE = "with the FP8 KV cache at scale 1, as TensorRT-LLM runs a unified checkpoint"
_ROWS = 4096


class Written(Protocol):
    """A build's files under the model's names."""

    def floats(self, name: str, rows: Array | slice = ...) -> Array: ...

    def input_scale(self, module: Module) -> float | None: ...

    def kv_scale(self, index: int, part: str) -> float: ...


def verify_build(trial: Trial) -> Outcome:
    spec, options, is_classic = trial.model.spec, trial.options, trial.options["layout"] == "classic"
    checks = [tokenizer_check(replace(trial, build=trial.build / engine.TOKENIZER) if is_classic else trial)]
    reason, prompt = engine.obstacle(trial.build, options), trial.tokenizer(SAMPLE_PROMPT).input_ids
    facts: Json = {"device": "cpu", "ran_on_target_device": False, "scored_in": "emulation"}
    other_kl, runtime = {}, EMULATION
    with failing_as("files", checks, Exception):
        files: Written = (classic if is_classic else unified).Files(spec, trial.build)
        checks += [_tensors_check(trial, files), _scales_check(trial, files, is_classic)]
        if not is_classic:  # its config.json is read by a model class, as the runtimes' own read it
            plain = from_quantized(trial.build, device="cpu", dtype=torch.float32, round_activations=False)
            checks.append(agreement(trial.expected, logits_of(plain, trial.tokens[0])))
            del plain
        stream, prepare = Stream(trial.model.source, files), _emulation(trial, files, files.kv_scale)
        noisy = _scored(trial, stream, prepare, trial.score)
        if options["kv_cache"] == "fp8" and not is_classic:
            scores, prepare = Scores(), _emulation(trial, files, lambda *_: 1.0)
            noisy = _scored(trial, stream, prepare, lambda at, own: scores.add(trial.tokens[at], trial.source(at), own))
            other_kl[AT_SCALE_ONE] = scores.kl
        new = [] if reason is None else greedy(stream, prompt, NEW_TOKENS, trial.source_sample, prepare)
        if reason is None:
            runtime = f"TensorRT-LLM {engine.installed()} on GPU, and scored in emulation"
            facts |= {"device": "gpu", "ran_on_target_device": True}
            with (
                failing_as("TensorRT-LLM", checks, Exception),
                engine.opened(trial.build, options, len(prompt) + 64) as run,
            ):
                new = run(prompt, NEW_TOKENS)
                checks.append(_generation_check(stream, prepare, prompt, new, usual_upset(trial.expected, noisy)))
        facts["sample"] = {"prompt": SAMPLE_PROMPT, "text": trial.tokenizer.decode(new)}
    notes = [f"the build has not run in TensorRT-LLM: {reason}."] if reason else []
    return Outcome(runtime, checks, facts, notes, reason is not None, other_kl)


def _tensors_check(trial: Trial, files: Written) -> Check:
    """Quantized weights come back exactly, and the rest as near as 16 bits hold them."""
    model, names, differing = trial.model, 0, list[str]()
    for module in model.spec.modules():
        for name, shape in module.tensors.items():
            is_exact = module.name in model.layers and name == module.weight
            step, tolerance = (shape[0], 0.0) if is_exact else (_ROWS, 2.0**-8)
            slices = (slice(at, at + step) for at in range(0, shape[0], step))
            pairs = ((files.floats(name, rows), model.floats(name, rows)) for rows in slices)
            differing += (
                [] if all(np.allclose(*pair, rtol=tolerance, atol=tolerance * 1e-4) for pair in pairs) else [name]
            )
            names += 1
    detail = (
        f"{some_of(differing)} differ from what was quantized" if differing else f"all {names} are what was quantized"
    )
    return Check("tensors", not differing, detail)


def _scales_check(trial: Trial, files: Written, is_classic: bool) -> Check:
    model, kv_cache, pairs = trial.model, trial.options["kv_cache"], {}
    for module in model.spec.matrices():
        if model.layers.get(module.name, {}).get("grid", {}).get("fp8"):
            pairs[module.name] = files.input_scale(module), scales.input_scale(model, module)
    for index, part in ((index, part) for index in range(model.spec.num_layers if kv_cache else 0) for part in "kv"):
        measured = scales.kv_scale(model, index, "kv" if is_classic else part, kv_cache)
        pairs[f"{part} of block {index}"] = files.kv_scale(index, part), measured
    differing = [name for name, (found, wanted) in pairs.items() if found != wanted or not 0 < wanted < math.inf]
    detail = f"those of {some_of(differing)} are not" if differing else f"all {len(pairs)} are"
    return Check("static scales", not differing, f"{detail} the measured ones")


def _emulation(trial: Trial, files: Written, kv_scale: Callable[[int, str], float]) -> Prepare:
    def inputs(module: Module, values: Tensor) -> Tensor:
        return values if scale_of[module.name] is None else rounded(values, torch.float8_e4m3fn, scale_of[module.name])

    def cached(index: int, part: str, heads: Tensor) -> Tensor:
        return rounded(heads, scales.KV_TYPES[trial.options["kv_cache"]], kv_scale(index, part))

    def prepare(block: Block, index: int) -> None:
        round_inputs(trial.model.spec, inputs, block, index)
        if trial.options["kv_cache"]:
            block.attention.cached = partial(cached, index)

    scale_of = {module.name: files.input_scale(module) for module in trial.model.spec.matrices()}
    return prepare


def _scored(trial: Trial, stream: Stream, prepare: Prepare, score: Callable[[int, Array], None]) -> Array:
    """Returns the first window's logits."""
    normed = forward(stream, trial.tokens, "verify: emulation", prepare)
    for window in reversed(range(len(normed))):
        score(window, logits := stream.logits(normed[window]).numpy())
    return logits


def _generation_check(stream: Stream, prepare: Prepare, prompt: list[int], new: list[int], noise: float) -> Check:
    if len(new) != NEW_TOKENS:
        return Check("TensorRT-LLM", False, f"{len(new)} of {NEW_TOKENS} tokens")
    normed = forward(stream, np.array([prompt + new[:-1]]), "verify: generation", prepare)[0, len(prompt) - 1 :]
    steps = log_probabilities(stream.logits(normed).numpy())
    miss, limit = float((steps.max(1) - steps[np.arange(len(new)), new]).mean()), 2 * (TIE_SLACK + noise)
    detail = f"{len(new)} tokens, off the emulation's choices by {miss:.2g} nats (limit {limit:.2g})"
    return Check("TensorRT-LLM", miss <= limit, detail)
