"""The fidelity gate in torch: qpipe's runtime in float32, then the outside loader in the type that it runs in."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from qpipe.checkpoint.packed_layers import StoredLayer, reader_of
from qpipe.checkpoint.probes import PROBES
from qpipe.checkpoint.source import PROCESSOR_FILES
from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.errors import some_of
from qpipe.evaluate.questions import SAMPLE_PROMPT
from qpipe.evaluate.reference import Streamed
from qpipe.evaluate.scores import Scores, deviation, divergence, log_probabilities, usual_upset
from qpipe.evaluate.torch_runners import TorchRunner, logits_of
from qpipe.runtime.greedy import greedy_tokens
from qpipe.runtime.loading import from_quantized
from qpipe.runtime.stored import StoredModel
from qpipe.support.files import Json
from qpipe.support.progress import track
from qpipe.targets._transformers import static_scales
from qpipe.targets._transformers.emulation import rounding_hooks
from qpipe.targets._transformers.outside import WIDENED_UP_TO, Loader, form_of, torch_device
from qpipe.targets.trial import Check, Outcome, Trial, failing_as

if TYPE_CHECKING:
    from qpipe.targets._transformers.image_prompt import ImagePrompt

NAME = "qpipe's torch runtime"
IMAGE_CHECK, WITH_KV_CACHE = "image prompt", "with the FP8 KV cache, emulated"
MAX_DEVIATION = 0.001
NOISE_MULTIPLE, LEAST_LIMIT, TIE_SLACK, NEW_TOKENS = 4, 1e-4, 0.02, 12


def tokenizer_check(trial: Trial) -> Check:
    own, source = load_tokenizer(trial.build), trial.tokenizer
    differing = [probe for probe in PROBES if own(probe).input_ids != source(probe).input_ids]
    if differing or own.chat_template != source.chat_template:
        return Check(
            "tokenizer", False, f"the build's differs on {differing[0]!r}" if differing else "another chat template"
        )
    return Check("tokenizer", True, f"the source's ids on {len(PROBES)} probes, and its chat template")


def _loaded(trial: Trial, **options: Any) -> Any:
    return from_quantized(trial.build, trust_remote_code=trial.trusted, **options)


def agreement(expected: Array, actual: Array, has_routers: bool = False, limit: float = MAX_DEVIATION) -> Check:
    worst = deviation(expected, actual, has_routers)
    return Check(
        "logits", worst <= limit, f"off the dequantized model's by {worst:.2g} of their spread (limit {limit:.2g})"
    )


@torch.compiler.set_stance("force_eager")  # GPTQModel would compile its layers, which takes minutes and a compiler
def verify_build(trial: Trial, loader: Loader, kv_cache: str | None) -> Outcome:
    info, formats = trial.model.info, {name: trial.model.format(name) for name in trial.model.layers}
    form = form_of(info, formats, trial.model.quantizes_activations)
    device, unused = torch_device(trial.device), loader.why_unused(info, form)
    checks, where = [tokenizer_check(trial)], "GPU" if device == "cuda" else "CPU"
    facts: Json = {"device": where.lower(), "ran_on_target_device": where.lower() == trial.device}
    facts["scored_in"], runtime = NAME, f"{NAME if unused else loader.name(info)} on {where}"
    notes, other_kl = list[str](), dict[str, float]()
    picture = image_prompt(trial, notes)
    with failing_as("logits", checks, Exception):
        dtype = torch.bfloat16 if form.is_fp4 and not unused else _dtype(trial, device, None if unused else loader)
        noise, noisy_picture, other_kl = read_back(trial, device, dtype, kv_cache, checks, picture, not unused)
        with failing_as("generation" if unused else "outside loader", checks, Exception):
            model = (
                _loaded(trial, device=device, dtype=dtype)
                if unused
                else loader.load(info, form, trial.build, device, dtype)
            )
            if not unused:
                if picture and noisy_picture is not None:  # first, as a user's first call can have an image
                    with failing_as(name := f"outside loader, {IMAGE_CHECK}", checks, Exception):
                        picture.generate_in(model)
                        found = picture.logits_in(model)
                        checks.append(within_noise(name, trial, picture.expected, found, noisy_picture))
                found = logits_of(model, trial.sample)
                checks.append(within_noise("outside loader", trial, trial.expected, found, noise))
            prompt, new = _generated(trial, model)
            trial.examine(TorchRunner(runtime, model, trial.own_tokenizer()))
            del model
            checks.append(judged(trial, device, prompt, new, noise))
            facts["sample"] = {"prompt": SAMPLE_PROMPT, "text": trial.tokenizer.decode(new)}
    return Outcome(runtime, checks, facts, notes, other_kl=other_kl)


def read_back(
    trial: Trial,
    device: str,
    dtype: torch.dtype,
    kv_cache: str | None,
    checks: list[Check],
    picture: "ImagePrompt | None",
    runs_picture: bool = False,
) -> tuple[Array, Array | None, dict[str, float]]:
    """In qpipe's runtime. The first sample's logits and the picture's, as noisy as `dtype` makes them; and more KLs."""
    noise, noisy_picture = _in_own_runtime(trial, device, dtype, checks, runs_picture, picture)
    if not kv_cache:
        return noise, noisy_picture, {}
    cached, kl = _with_kv_cache(trial, kv_cache, checks)
    return max(noise, cached, key=partial(divergence, trial.expected)), noisy_picture, {WITH_KV_CACHE: kl}


def _with_kv_cache(trial: Trial, kv_cache: str, checks: list[Check]) -> tuple[Array, float]:
    """The first sample's logits and the KL, with the files' own scales."""
    model, stored, scores = trial.model, StoredModel(str(trial.build), "", {}), Scores()
    tensors = stored.tensors(None, stored.settings(), True)

    def scale(index: int, part: str) -> float:
        return float(tensors[f"{static_scales.attention_of(model, index)}.{part}_scale"])

    places = [(index, part) for index in range(len(model.info.blocks)) for part in "kv"]
    agree = all(scale(*place) == static_scales.kv_scale(model, *place, kv_cache) for place in places)
    checks.append(Check("KV scales", agree, f"{'all' if agree else 'not all'} {len(places)} are the measured ones"))
    hooks = rounding_hooks(model, partial(static_scales.input_scale, model), kv_cache, scale)
    reference = Streamed(model.source, model.floats, hooks).run(trial.tokens, "verify: KV cache")
    for sample in reversed(range(len(trial.tokens))):
        scores.add(trial.tokens[sample], trial.source(sample), logits := reference.logits(sample))
    return logits[: len(trial.sample)], scores.kl


def image_prompt(trial: Trial, notes: list[str]) -> "ImagePrompt | None":
    sees = trial.model.source.tensor_map.towers and trial.model.source.hashes.keys() & PROCESSOR_FILES
    return _image_prompt(trial, notes) if sees else None


def _image_prompt(trial: Trial, notes: list[str]) -> "ImagePrompt | None":
    from qpipe.solver.calibration.image_samples import cause_of
    from qpipe.targets._transformers.image_prompt import ImagePrompt

    try:
        return ImagePrompt(trial)
    except Exception as error:  # of the source's processor, so the build is not to blame
        notes.append(f"the vision part is not verified, as no image can be prepared: {cause_of(error)}")
        return None


def _dtype(trial: Trial, device: str, loader: Loader | None) -> torch.dtype:
    if device == "cpu" and (loader is None or (loader.in_float32 and trial.model.info.parameters < WIDENED_UP_TO)):
        return torch.float32
    return torch.bfloat16 if device == "cpu" or trial.model.source.tensor_map.dtype == "bfloat16" else torch.float16


def _in_own_runtime(
    trial: Trial, device: str, dtype: torch.dtype, checks: list[Check], has_loader: bool, picture: "ImagePrompt | None"
) -> tuple[Array, Array | None]:
    """Scores every sample. Returns the first one's logits, and the picture's, with the last runtime's rounding."""
    sample, rounds = trial.sample, trial.model.rounds_inputs
    model = _loaded(trial, device=device, dtype=torch.float32, round_activations=False)
    checks.append(agreement(trial.expected, exact := logits_of(model, sample), trial.model.info.has_routers))
    if trial.model.info.has_routers:
        checks.append(_weights_check(trial))
    if picture:
        with failing_as(IMAGE_CHECK, checks, Exception):
            check = agreement(picture.expected, picture.logits_in(model), trial.model.info.has_routers)
            checks.append(replace(check, name=IMAGE_CHECK))
    if rounds:
        del model
        model = _loaded(trial, device=device, dtype=torch.float32)
    for index in track(range(len(trial.tokens)), "verify: runtime"):
        is_known = not (index or rounds) and len(sample) == trial.tokens.shape[1]
        trial.score(index, exact if is_known else logits_of(model, trial.tokens[index]))
    del model, exact
    model = _loaded(trial, device=device, dtype=dtype, use_triton=False)
    sees = has_loader and any(own.name == IMAGE_CHECK and own.passed for own in checks)
    noisy, noisy_picture = logits_of(model, sample), picture.logits_in(model) if picture and sees else None
    del model
    if device == "cuda":
        found = logits_of(_loaded(trial, device=device, dtype=dtype), sample)
        checks.append(within_noise("Triton kernels", trial, trial.expected, found, noisy))
    return noisy, noisy_picture


def _weights_check(trial: Trial) -> Check:
    """The logits of a mixture say little of an expert that few tokens reach, so each layer is read back."""
    stored, groups = StoredModel(str(trial.build), "", {}), dict[str, dict[str, torch.Tensor]]()
    settings, differing = stored.settings(), []
    for name, tensor in stored.tensors(None, settings, True).items():
        groups.setdefault(name.rpartition(".")[0], {})[name.rpartition(".")[2]] = tensor
    for linear in (own for own in trial.model.info.linears if own.name in trial.model.layers):
        layer = StoredLayer(linear.name, groups[linear.name], linear.shape[0], linear.shape[1], linear.transposed)
        found = reader_of(settings)(layer, settings).rows(np.arange(layer.outputs))
        differing += [] if np.array_equal(found, trial.model.floats(linear.weight)) else [linear.name]
    detail = f"{some_of(differing)} differ from" if differing else f"all {len(trial.model.layers)} layers are"
    return Check("weights", not differing, f"{detail} what was quantized")


def within_noise(name: str, trial: Trial, expected: Array, found: Array, noisy: Array) -> Check:
    """Two right runs in 16 or 8 bits differ by as much as their rounding, so that sets the limit."""
    actual, noise = (divergence(expected, own, trial.model.info.has_routers) for own in (found, noisy))
    limit = NOISE_MULTIPLE * noise + LEAST_LIMIT
    return Check(name, actual <= limit, f"KL {actual:.2g} to the dequantized model (limit {limit:.2g})")


def _generated(trial: Trial, model: Any) -> tuple[list[int], list[int]]:
    prompt = trial.tokenizer(SAMPLE_PROMPT).input_ids
    return prompt, greedy_tokens(model, prompt, max(1, min(NEW_TOKENS, trial.model.info.max_positions - len(prompt))))


def judged(trial: Trial, device: str, prompt: list[int], new: list[int], noisy: Array) -> Check:
    judge = _loaded(trial, device=device, dtype=torch.float32, round_activations=False)
    steps = log_probabilities(logits_of(judge, np.array(prompt + new[:-1])))[len(prompt) - 1 :]
    misses = np.sort(steps.max(1) - steps[np.arange(len(new)), new])
    upset = len(new) // 4 if trial.model.info.has_routers else 0  # by a router's near ties
    miss = float(misses[: len(new) - upset].mean())
    # The likeliest token's upset understates that of the others once inputs have 4 bits.
    is_coarse = any(trial.model.format(name).input_rounding == "fp4" for name in trial.model.layers)
    limit = TIE_SLACK + (3 if is_coarse else 2) * usual_upset(trial.expected, noisy)
    # Some classes generate otherwise than they score a whole text: longrope keeps the keys that it turned earlier.
    if miss > limit and new == Streamed(trial.model.source, trial.model.floats).generate(prompt, len(new)):
        return Check("generation", True, f"the {len(new)} tokens that the dequantized model's class generates")
    detail = f"{len(new)} tokens, off the dequantized model's choices by {miss:.2g} nats (limit {limit:.2g})"
    return Check("generation", miss <= limit, detail)
