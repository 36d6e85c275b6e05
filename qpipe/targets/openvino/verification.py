"""The fidelity gate in OpenVINO. One compiled copy of a large model is in memory at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from typing import Any

import openvino as ov

from qpipe.checkpoint.tensors import Array
from qpipe.evaluate.questions import SAMPLE_PROMPT
from qpipe.evaluate.scores import Scores, deviation, usual_upset
from qpipe.support.files import Json
from qpipe.support.progress import track
from qpipe.targets.openvino import graph_file, structure
from qpipe.targets.openvino.accepts import why_not_paged
from qpipe.targets.openvino.generation import (
    Generated,
    Judge,
    generate,
    generate_as_npu,
    generate_from_text,
    make_prompts,
)
from qpipe.targets.openvino.pipelines import EXACT, MODES, fixed_length, open_pipeline, present_device
from qpipe.targets.openvino.runner import GenAiRunner
from qpipe.targets.openvino.scorer import Scorer, read_graph
from qpipe.targets.openvino.tokenizer import compare_tokenizers
from qpipe.targets.openvino.vision import has_sdpa_mode, type_of
from qpipe.targets.trial import Check, Outcome, Trial, failing_as

MAX_DEVIATION = 0.001
MAX_DEFAULT_KL = 0.25  # healthy builds show under 0.02; a faulty kernel shows several nats
_IN_F32 = {"INFERENCE_PRECISION_HINT": "f32"}
_SMALL_BYTES = 0.3e9

Take = Callable[[str], Any]


def _compiled(trial: Trial, modes: tuple[str, ...], device: str) -> Take:
    """Gives each copy once. Compiling takes one core, and most of a small model's time, so those are made together."""

    def scorer(properties: Json) -> Scorer:
        return Scorer(read_graph(trial.build), trial.threads, properties)

    makers: dict[str, Callable[[], Any]] = {"exact": partial(scorer, EXACT), "default": partial(scorer, {})}
    makers |= {mode: partial(open_pipeline, trial.build, mode, "CPU", trial.threads, EXACT) for mode in modes}
    makers["users'"] = partial(open_pipeline, trial.build, modes[0], device, trial.threads)
    if sum(path.stat().st_size for path in trial.build.glob("*.bin")) < _SMALL_BYTES:
        with ThreadPoolExecutor(trial.threads) as pool:
            makers = {name: pool.submit(make).result for name, make in makers.items()}
    return lambda name: makers.pop(name)()


def verify_build(trial: Trial, float_vision: bool) -> Outcome:
    model, device = trial.model, present_device(trial.device)
    checks = compare_tokenizers(trial.tokenizer, model.source.side_files, trial.build)
    prompts = make_prompts(model.info, trial.tokens)
    spec, windows, pages = model.info.spec, model.info.mixing.windows, not why_not_paged(model.info.mixing)
    has_sdpa = not model.info.vision or has_sdpa_mode(type_of(model.info))
    modes = tuple(mode for mode, runs in zip(MODES, (has_sdpa, pages), strict=True) if runs)
    generated, take = dict[str, list[Generated]](), _compiled(trial, modes, device)
    for mode in track(modes, "verify: generation"):
        with failing_as(f"{mode} mode", checks):
            pipeline = take(mode)
            runs = (
                generate_from_text(pipeline, trial.tokenizer, prompts)
                if model.info.vision
                else generate(pipeline, prompts)
            )
            generated |= {f"{mode} mode, {kind}": sequences for kind, sequences in runs.items()}
            del pipeline
    if trial.device == "npu":
        with failing_as("NPU pipeline", checks):
            generated["NPU pipeline on the CPU"] = generate_as_npu(trial.build, prompts)
    if any(windows) and pages:
        with failing_as("paged windows", checks):
            checks.append(structure.paged_windows(ov.Core().read_model(graph_file(trial.build)), windows))
    if spec and spec.positions == "alibi" and pages:
        with failing_as("paged slopes", checks):
            checks.append(structure.paged_slopes(read_graph(trial.build), spec))
    with failing_as("logits", checks):
        checks += _logit_checks(trial, take, generated)
    facts: Json = {"device": device.lower(), "ran_on_target_device": device == trial.device.upper()}
    notes: list[str] = []
    with failing_as("default settings", checks):
        checks.append(_default_settings(trial, take, facts, notes))
    with failing_as("text generation", checks):
        required = facts.get("required_properties") if device == "CPU" else None
        pipeline = open_pipeline(trial.build, modes[0], device, trial.threads, required) if required else take("users'")
        reply = pipeline.generate(
            SAMPLE_PROMPT if model.info.vision else [SAMPLE_PROMPT], generation_config=fixed_length(12)
        )
        count = reply.perf_metrics.get_num_generated_tokens()
        checks.append(Check("text generation", count == 12, f"{count} of 12 tokens from a text prompt on {device}"))
        facts["sample"] = {"prompt": SAMPLE_PROMPT, "text": reply.texts[0]}
        trial.examine(GenAiRunner(trial, pipeline, device))
        del pipeline
    runtime = f"OpenVINO GenAI {version('openvino-genai')} on {' and '.join(sorted({'CPU', device}))}"
    outcome = Outcome(runtime, checks, facts, notes)
    return _verify_whole(outcome, trial, modes, float_vision) if model.info.vision else outcome


def _verify_whole(outcome: Outcome, trial: Trial, modes: tuple[str, ...], float_vision: bool) -> Outcome:
    from qpipe.targets.openvino.vision.verification import with_image_prompt

    return with_image_prompt(outcome, trial, modes, float_vision)


def _logit_checks(trial: Trial, take: Take, generated: dict[str, list[Generated]]) -> list[Check]:
    """Also scores every sample, for the quality gate."""
    checks, noise, sample = [], 0.0, trial.tokens[0]
    if trial.emulated is not None:
        # A last-digit difference flips a rounding, and flips snowball: two right runs differ by as much as the
        # rounding itself. So the weights are compared with it off, the ranges exactly, and the whole within its noise.
        checks.append(structure.activation_ranges(read_graph(trial.build), trial.model))
        plain = Scorer(structure.without_activation_rounding(read_graph(trial.build)), trial.threads, EXACT)(sample)
        checks.append(_agreement(trial.expected, plain))
        noise = usual_upset(trial.expected, trial.emulated)
    scorer = take("exact")
    for index in track(range(len(trial.tokens)), "verify: runtime"):
        logits = scorer(trial.tokens[index])
        trial.score(index, logits)
        if index == 0 and trial.emulated is None:
            checks.append(_agreement(trial.expected, logits))
        elif index == 0 and trial.emulated is not None:
            actual, limit = _kl(sample, trial.expected, logits), 2 * _kl(sample, trial.expected, trial.emulated) + 1e-4
            checks.append(
                Check("integer products", actual <= limit, f"rounding adds KL {actual:.2g} (limit {limit:.2g})")
            )
    judge = Judge(scorer, noise)
    return checks + [judge.check(name, sequences) for name, sequences in generated.items()]


def _agreement(expected: Array, actual: Array) -> Check:
    if actual.shape != expected.shape:
        raise RuntimeError(f"the logits have shape {list(actual.shape)}, not {list(expected.shape)}")
    worst = deviation(expected, actual)
    detail = f"off the dequantized model's by {worst:.2g} of their spread (limit {MAX_DEVIATION})"
    return Check("logits", worst <= MAX_DEVIATION, detail)


def _kl(sample: Array, expected: Array, actual: Array) -> float:
    scores = Scores()
    scores.add(sample, expected, actual)
    return scores.kl


def _default_settings(trial: Trial, take: Take, facts: Json, notes: list[str]) -> Check:
    """Users run with the plugin's own precision choices, which the exact comparison turns off.

    Some models lose their digits in BF16 whatever the weights' format, and no setting in the graph prevents it.
    """
    sample = trial.tokens[0]
    limit = MAX_DEFAULT_KL + (0 if trial.emulated is None else 2 * _kl(sample, trial.expected, trial.emulated))

    def added(scorer: Scorer) -> float:
        return _kl(sample, trial.expected, scorer(sample))

    usual = added(take("default"))
    detail = f"KL {usual:.2g} to the dequantized model (limit {limit:.2g})"
    if usual <= limit or not (wide := added(Scorer(read_graph(trial.build), trial.threads, _IN_F32))) <= limit:
        return Check("default settings", usual <= limit, detail)
    facts["required_properties"] = _IN_F32
    notes.append(
        f"WARNING: this CPU's default 16-bit arithmetic adds KL {usual:.2g} to this model. "
        'Load the build with INFERENCE_PRECISION_HINT="f32".'
    )
    return Check("default settings", True, f"{detail}, and {wide:.2g} with INFERENCE_PRECISION_HINT=f32")
