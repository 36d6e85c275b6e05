"""Runs the written files with their rounding emulated, and in TensorRT-LLM too where that can be done."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.tokenizer import end_token_ids, load_tokenizer
from qpipe.errors import some_of
from qpipe.evaluate.questions import SAMPLE_PROMPT
from qpipe.evaluate.reference import Streamed, holding
from qpipe.evaluate.runner import Question, TokenRunner
from qpipe.evaluate.scores import Scores, log_probabilities, usual_upset
from qpipe.evaluate.torch_runners import StreamedRunner, logits_of
from qpipe.runtime.loading import from_quantized
from qpipe.support.files import Json
from qpipe.targets._transformers import static_scales
from qpipe.targets._transformers.emulation import rounding_hooks
from qpipe.targets._transformers.verification import NEW_TOKENS, TIE_SLACK, agreement, tokenizer_check
from qpipe.targets.tensorrt_llm import classic, engine, unified
from qpipe.targets.trial import Check, Outcome, Trial, failing_as

EMULATION = "an emulation on the CPU, not in TensorRT-LLM"
AT_SCALE_ONE = "with the FP8 KV cache at scale 1, as TensorRT-LLM runs a unified checkpoint"
_ROWS = 4096


class Written(Protocol):
    """A build's files under the model's names."""

    def floats(self, name: str, rows: Array | slice = ...) -> Array: ...

    def input_scale(self, layer: str) -> float | None: ...

    def kv_scale(self, index: int, part: str) -> float: ...


class _EngineRunner(TokenRunner):
    """The engine gives tokens only, so the logits are the emulation's."""

    def __init__(self, side_files: Path, run: engine.Generate, emulation: Streamed) -> None:
        tokenizer = load_tokenizer(side_files)
        super().__init__(f"TensorRT-LLM {engine.installed()} on GPU", tokenizer, end_token_ids(side_files, tokenizer))
        self._run, self._emulation = run, emulation

    def logits(self, tokens: Array) -> Array:
        return self._emulation.run(tokens[None], "verify: emulation").logits(0)

    def generate(self, prompts: list[list[int]], questions: list[Question]) -> list[list[int]]:
        return [self._run(prompt, own.limit) for prompt, own in zip(prompts, questions, strict=True)]


def verify_build(trial: Trial, options: Json) -> Outcome:
    spec, is_classic = trial.model.spec, options["layout"] == "classic"
    side_files = trial.build / engine.TOKENIZER if is_classic else trial.build
    checks = [tokenizer_check(replace(trial, build=side_files))]
    reason, prompt = engine.obstacle(trial.build, options), trial.tokenizer(SAMPLE_PROMPT).input_ids
    facts: Json = {"device": "cpu", "ran_on_target_device": False, "scored_in": "emulation"}
    other_kl, runtime = {}, EMULATION
    with failing_as("files", checks, Exception):
        files: Written = classic.Files(spec, trial.build) if is_classic else unified.Files(trial.model, trial.build)
        checks += [_tensors_check(trial, files), _scales_check(trial, files, options["kv_cache"], is_classic)]
        if not is_classic:  # its config.json is read by a model class, as the runtimes' own read it
            plain = from_quantized(trial.build, device="cpu", dtype=torch.float32, round_activations=False)
            checks.append(agreement(trial.expected, logits_of(plain, trial.tokens[0]), trial.model.info.has_routers))
            del plain
        emulation = _emulation(trial, files, None, files.kv_scale)
        noisy = _scored(trial, emulation, trial.score)
        if kv_cache := options["kv_cache"]:
            is_ignored = kv_cache == "fp8" and not is_classic
            scores, emulation = (
                Scores(),
                _emulation(trial, files, kv_cache, (lambda *_: 1.0) if is_ignored else files.kv_scale),
            )
            noisy = _scored(trial, emulation, lambda at, own: scores.add(trial.tokens[at], trial.source(at), own))
            other_kl[AT_SCALE_ONE if is_ignored else f"with the {kv_cache.upper()} KV cache, emulated"] = scores.kl
        if reason is None:
            runtime = f"TensorRT-LLM {engine.installed()} on GPU, and scored in emulation"
            facts |= {"device": "gpu", "ran_on_target_device": True}
            with (
                failing_as("TensorRT-LLM", checks, Exception),
                engine.opened(trial.build, options, max(len(prompt) + 64, trial.context)) as run,
            ):
                new = run(prompt, NEW_TOKENS)
                checks.append(_generation_check(emulation, prompt, new, usual_upset(trial.expected, noisy)))
                facts["sample"] = {"prompt": SAMPLE_PROMPT, "text": trial.tokenizer.decode(new)}
                trial.examine(_EngineRunner(side_files, run, emulation))
        else:
            hooks = rounding_hooks(trial.model, files.input_scale, None, files.kv_scale)
            with holding(files.floats, trial.model.info) as floats:
                runner = StreamedRunner(EMULATION, trial.model.source, load_tokenizer(side_files), floats, hooks)
                runner.stops = end_token_ids(side_files, runner.tokenizer)
                trial.examine(runner)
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


def _scales_check(trial: Trial, files: Written, kv_cache: str, is_classic: bool) -> Check:
    model, pairs = trial.model, {}
    for name in model.layers:
        if (wanted := static_scales.input_scale(model, name)) is not None:
            pairs[name] = files.input_scale(name), wanted
    for index, part in ((index, part) for index in range(model.spec.num_layers if kv_cache else 0) for part in "kv"):
        measured = static_scales.kv_scale(model, index, "kv" if is_classic else part, kv_cache)
        pairs[f"{part} of block {index}"] = files.kv_scale(index, part), measured
    differing = [name for name, (found, wanted) in pairs.items() if found != wanted or not 0 < wanted < math.inf]
    detail = f"those of {some_of(differing)} are not" if differing else f"all {len(pairs)} are"
    return Check("static scales", not differing, f"{detail} the measured ones")


def _emulation(trial: Trial, files: Written, kv_cache: str | None, kv_scale: Callable[[int, str], float]) -> Streamed:
    hooks = rounding_hooks(trial.model, files.input_scale, kv_cache, kv_scale)
    return Streamed(trial.model.source, files.floats, hooks)


def _scored(trial: Trial, emulation: Streamed, score: Callable[[int, Array], None]) -> Array:
    """Returns the first sample's logits."""
    reference = emulation.run(trial.tokens, "verify: emulation")
    for sample in range(len(trial.tokens)):
        score(sample, reference.logits(sample))
    return reference.logits(0)


def _generation_check(emulation: Streamed, prompt: list[int], new: list[int], noise: float) -> Check:
    if len(new) != NEW_TOKENS:
        return Check("TensorRT-LLM", False, f"{len(new)} of {NEW_TOKENS} tokens")
    logits = emulation.run(np.array([prompt + new[:-1]]), "verify: generation").logits(0)
    steps = log_probabilities(logits[len(prompt) - 1 :])
    miss, limit = float((steps.max(1) - steps[np.arange(len(new)), new]).mean()), 2 * (TIE_SLACK + noise)
    detail = f"{len(new)} tokens, off the emulation's choices by {miss:.2g} nats (limit {limit:.2g})"
    return Check("TensorRT-LLM", miss <= limit, detail)
