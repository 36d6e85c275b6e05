"""The fidelity gate in torch: qpipe's runtime in float32, then the outside loader in the type that it runs in."""

from typing import Any

import numpy as np
import torch

from qpipe.checkpoint.probes import PROBES
from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.runtime.loading import from_quantized
from qpipe.runtime.scoring import deviation, divergence, log_probabilities, usual_upset
from qpipe.support.files import Json
from qpipe.support.progress import track
from qpipe.targets import SAMPLE_PROMPT, Check, Outcome, Trial, failing_as
from qpipe.targets._transformers.outside import WIDENED_UP_TO, Form, Loader, torch_device
from qpipe.targets._transformers.writer import dtype_of

MAX_DEVIATION = 0.001
NOISE_MULTIPLE, LEAST_LIMIT, TIE_SLACK, NEW_TOKENS = 4, 1e-4, 0.02, 12


@torch.no_grad()
def logits_of(model: Any, tokens: Array) -> Array:
    return model(torch.tensor(tokens, device=model.device)[None], use_cache=False).logits[0].float().cpu().numpy()


def tokenizer_check(trial: Trial) -> Check:
    own, source = load_tokenizer(trial.build), trial.tokenizer
    differing = [probe for probe in PROBES if own(probe).input_ids != source(probe).input_ids]
    if differing or own.chat_template != source.chat_template:
        return Check(
            "tokenizer", False, f"the build's differs on {differing[0]!r}" if differing else "another chat template"
        )
    return Check("tokenizer", True, f"the source's ids on {len(PROBES)} probes, and its chat template")


def agreement(expected: Array, actual: Array, limit: float = MAX_DEVIATION) -> Check:
    worst = deviation(expected, actual)
    return Check(
        "logits", worst <= limit, f"off the dequantized model's by {worst:.2g} of their spread (limit {limit:.2g})"
    )


@torch.compiler.set_stance("force_eager")  # GPTQModel would compile its layers, which takes minutes and a compiler
def verify_build(trial: Trial, loader: Loader) -> Outcome:
    spec, symmetric = trial.model.spec, all(layer["grid"]["symmetric"] for layer in trial.model.layers.values())
    form = Form(symmetric, not (trial.model.quantizes_activations or trial.model.has_ranges))
    device, unused = torch_device(trial.device), loader.why_unused(spec, form)
    checks, where = [tokenizer_check(trial)], "GPU" if device == "cuda" else "CPU"
    facts: Json = {"device": where.lower(), "ran_on_target_device": where.lower() == trial.device}
    facts["scored_in"] = own_name = "qpipe's torch runtime"
    with failing_as("logits", checks, Exception):
        noise = _in_own_runtime(trial, device, checks, None if unused else loader)
        with failing_as("generation" if unused else "outside loader", checks, Exception):
            dtype = _dtype(trial, device, None if unused else loader)
            model = (
                from_quantized(trial.build, device=device, dtype=dtype)
                if unused
                else loader.load(spec, trial.build, device, dtype)
            )
            if not unused:
                checks.append(_within_noise("outside loader", trial, logits_of(model, trial.tokens[0]), noise))
            prompt, new = _generated(trial, model)
            del model
            checks.append(_judged(trial, device, prompt, new, noise))
            facts["sample"] = {"prompt": SAMPLE_PROMPT, "text": trial.tokenizer.decode(new)}
    return Outcome(f"{own_name if unused else loader.name(spec)} on {where}", checks, facts)


def _dtype(trial: Trial, device: str, loader: Loader | None) -> torch.dtype:
    if device == "cpu" and (loader is None or (loader.in_float32 and trial.model.spec.parameters < WIDENED_UP_TO)):
        return torch.float32
    return torch.bfloat16 if device == "cpu" or dtype_of(trial.model.source) == "bfloat16" else torch.float16


def _in_own_runtime(trial: Trial, device: str, checks: list[Check], loader: Loader | None) -> Array:
    """Scores every window. Returns the first one's logits with the rounding that the last runtime should add."""
    window, rounds = trial.tokens[0], trial.model.quantizes_activations or trial.model.has_ranges
    model = from_quantized(trial.build, device=device, dtype=torch.float32, round_activations=False)
    checks.append(agreement(trial.expected, logits_of(model, window)))
    if rounds:
        del model
        model = from_quantized(trial.build, device=device, dtype=torch.float32)
    for index in track(range(len(trial.tokens)), "verify: runtime"):
        trial.score(index, logits_of(model, trial.tokens[index]))
    del model
    dtype = _dtype(trial, device, loader)
    noisy = logits_of(from_quantized(trial.build, device=device, dtype=dtype, use_triton=False), window)
    if device == "cuda":
        found = logits_of(from_quantized(trial.build, device=device, dtype=dtype), window)
        checks.append(_within_noise("Triton kernels", trial, found, noisy))
    return noisy


def _within_noise(name: str, trial: Trial, found: Array, noisy: Array) -> Check:
    """Two right runs in 16 or 8 bits differ by as much as their rounding, so that sets the limit."""
    actual, noise = (divergence(trial.expected, own, bool(trial.model.spec.num_experts)) for own in (found, noisy))
    limit = NOISE_MULTIPLE * noise + LEAST_LIMIT
    return Check(name, actual <= limit, f"KL {actual:.2g} to the dequantized model (limit {limit:.2g})")


def _generated(trial: Trial, model: Any) -> tuple[list[int], list[int]]:
    """Greedy from the KV cache, whatever the model's own settings for generation are."""
    prompt, new, cache = trial.tokenizer(SAMPLE_PROMPT).input_ids, list[int](), None
    with torch.no_grad():
        for _ in range(max(1, min(NEW_TOKENS, trial.model.spec.max_positions - len(prompt)))):
            step = model(torch.tensor([new[-1:] or prompt], device=model.device), past_key_values=cache, use_cache=True)
            new, cache = [*new, int(step.logits[0, -1].argmax())], step.past_key_values
    return prompt, new


def _judged(trial: Trial, device: str, prompt: list[int], new: list[int], noisy: Array) -> Check:
    judge = from_quantized(trial.build, device=device, dtype=torch.float32, round_activations=False)
    steps = log_probabilities(logits_of(judge, np.array(prompt + new[:-1])))[len(prompt) - 1 :]
    miss = float((steps.max(1) - steps[np.arange(len(new)), new]).mean())
    limit = TIE_SLACK + 2 * usual_upset(trial.expected, noisy)
    detail = f"{len(new)} tokens, off the dequantized model's choices by {miss:.2g} nats (limit {limit:.2g})"
    return Check("generation", miss <= limit, detail)
