"""The fidelity gate in llama.cpp.

Its kernels round each matrix's inputs, so it cannot match the dequantized model tightly. The limit is a multiple of
what the same rounding does in the reference.
"""

import copy
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.evaluate.questions import SAMPLE_PROMPT
from qpipe.evaluate.reference import Streamed, dequantized_reference
from qpipe.evaluate.scores import divergence, log_probabilities, usual_upset
from qpipe.model.info import ModelInfo
from qpipe.support.files import Json
from qpipe.targets.dequantized import DEQUANTIZED, score_dequantized
from qpipe.targets.gguf import llama_cpp
from qpipe.targets.gguf.layout import blueprint_of, exact_context
from qpipe.targets.gguf.noise import TIPPED, Rounding
from qpipe.targets.gguf.parity import compare_tokenizers
from qpipe.targets.gguf.runner import SPARE, LlamaRunner, text_of
from qpipe.targets.gguf.server import serving_vocabulary
from qpipe.targets.gguf.vision.verification import with_image_prompt
from qpipe.targets.gguf.writer import stored_type
from qpipe.targets.trial import Check, Outcome, Trial

NOISE_MULTIPLE, LEAST_LIMIT = 3, 2e-5
NEW_TOKENS, TIE_SLACK = 12, 0.02


def as_text_gives(tokens: Array, tokenizer: Any, info: ModelInfo) -> Array:
    """llama.cpp's programs take text, so the samples become ones that their own text gives back."""
    length, rows = min(tokens.shape[1], exact_context(info)), []
    for row in tokens.tolist():
        for _ in range(16):
            row, before = tokenizer(text_of(tokenizer, row[:length]) or ".", verbose=False).input_ids, row
            if row == before and len(row) <= length:
                break
            row = row[: length - 3] if len(row) > length and row == before else row
        rows.append(row[:length])
    return np.array([row[: min(map(len, rows))] for row in rows])


def _emulated(trial: Trial, rounding: Rounding) -> Array:
    model = Streamed(trial.model.source, trial.model.floats, rounding.hooks)
    return model.run(trial.sample[None], "verify: rounded activations").logits(0)


def _as_llama_cpp_defines(trial: Trial, changes: Json) -> Trial:
    model = copy.copy(trial.model)
    model.source = source = copy.copy(model.source)
    source.described = replace(source.described, changes=source.described.changes | changes)
    return replace(trial, model=model, expected=dequantized_reference(model, trial.sample[None], False).logits(0))


def verify_build(trial: Trial) -> Outcome:
    blueprint = blueprint_of(trial.model.info)
    trial = _as_llama_cpp_defines(trial, blueprint.changes) if blueprint.changes else trial
    model, file = trial.model, llama_cpp.first_file(trial.build)
    keys = llama_cpp.header_of(file).metadata
    score_dequantized(trial)
    checks, facts = compare_tokenizers(trial.tokenizer, model.source.side_files, keys), dict[str, Any]()
    rounding = Rounding({layer: stored_type(model, own) for own in blueprint.entries for layer in own.layers})
    emulated = _emulated(trial, rounding)
    try:
        with closing(LlamaRunner(trial)) as runner:
            checks.append(_logits(trial, runner.logits(trial.sample), emulated, rounding))
            check, facts["sample"] = _generation(trial, file, keys, emulated)
            checks.append(check)
            trial.examine(runner)
    except RuntimeError as error:  # a verdict on the build, not a crash
        checks.append(Check("llama.cpp", False, str(error)))
    facts |= {"device": "cpu", "ran_on_target_device": trial.device == "cpu", "scored_in": DEQUANTIZED}
    outcome = Outcome(f"llama.cpp {llama_cpp.programs()} on CPU", checks, facts)
    return with_image_prompt(outcome, trial, file, rounding) if model.info.vision else outcome


def _logits(trial: Trial, first: Array, emulated: Array, rounding: Rounding) -> Check:
    is_mixture = trial.model.info.has_routers

    def distance(reference: Array, other: Array = first) -> float:
        return divergence(reference[: len(first)], other[: len(first)], is_mixture)

    found, limit = distance(trial.expected), NOISE_MULTIPLE * distance(trial.expected, emulated) + LEAST_LIMIT
    detail = f"KL {found:.2g} to the dequantized model (limit {limit:.2g})"
    if is_mixture and found > limit:
        tipped = rounding.with_other_ties(lambda own: distance(_emulated(trial, own)), limit)
        if tipped is not None:
            return Check("logits", True, detail + TIPPED.format(tipped))
    return Check("logits", found <= limit, detail)


def _generation(trial: Trial, file: Path, keys: Json, emulated: Array) -> tuple[Check, dict[str, str]]:
    prompt = trial.tokenizer(SAMPLE_PROMPT).input_ids
    whole = llama_cpp.generate(file, SAMPLE_PROMPT, NEW_TOKENS, len(prompt) + SPARE, trial.threads, trial.work)
    new = whole[len(prompt) :][:NEW_TOKENS]
    sample = {"prompt": SAMPLE_PROMPT, "text": trial.tokenizer.decode(new)}
    if whole[: len(prompt)] != prompt or len(new) < NEW_TOKENS:
        return Check("generation", False, f"{len(new)} of {NEW_TOKENS} tokens after {whole[: len(prompt)]}."), sample
    judged = np.array([(prompt + new)[: exact_context(trial.model.info) + 1]])[:, :-1]
    steps = log_probabilities(dequantized_reference(trial.model, judged, False).logits(0))[len(prompt) - 1 :]
    _without_stops(steps, new, keys)
    miss = float((steps.max(1) - steps[np.arange(len(steps)), new[: len(steps)]]).mean()) if len(steps) else 0.0
    limit = TIE_SLACK + 2 * usual_upset(trial.expected, emulated)
    detail = f"{len(steps)} tokens, off the dequantized model's choices by {miss:.2g} nats (limit {limit:.2g})"
    return Check("generation", miss <= limit, detail), sample


def _without_stops(steps: Array, chosen: list[int], keys: Json) -> None:
    """llama.cpp was not allowed the tokens that end a reply, which can be more than the model declares."""
    if steps.argmax(1).tolist() == chosen[: len(steps)]:
        return
    with serving_vocabulary(keys) as server:
        for step, token in zip(steps, chosen, strict=False):
            while (best := int(step.argmax())) != token and np.isfinite(step[best]) and server.stops_on(best):
                step[best] = -np.inf
