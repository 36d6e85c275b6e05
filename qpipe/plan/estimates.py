"""Size, time and memory from the shapes. The rates were measured on two cores of a server."""

import math
from collections import Counter
from dataclasses import replace

from qpipe.formats import FALLBACK, BlockFormat, Format
from qpipe.plan.budget import carried
from qpipe.plan.effort import with_normal
from qpipe.plan.types import Plan, Text
from qpipe.solver.costs import CLASS_BYTES, TOWERS_AT_ONCE, activation_bytes, pass_cost
from qpipe.solver.methods import Cost
from qpipe.support import machine
from qpipe.support.speed import flops_a_thread
from qpipe.targets.timings import memory_to_time

_HASHED_A_SECOND = 8e8  # bytes a thread
_WRITTEN_A_SECOND = 2.5e8  # written and hashed
_IMAGE_TOKENS, _PATCHES = 400, 4096  # of verify's picture, about
_ANSWERS, _TASK_TOKENS = 6, 100  # whole answers that verify generates, and the length of a task's, about
_ENCODING_BYTES = 0.7e9  # a vision part's activations for one row


def quantized_size(plan: Plan) -> float:
    if plan.budget:
        return plan.budget.size
    alike = Counter((fmt, own.shape) for own in plan.info.linears if (fmt := plan.formats.get(own.name)))
    total, layout = 0.0, plan.target.layout
    for (fmt, shape), count in alike.items():
        share = plan.settings.quant.ratio if fmt.bits < 8 else 1
        total += count * (share * layout.nbytes(fmt, shape) + (1 - share) * FALLBACK.nbytes(shape))
    return total


def weights_size(plan: Plan) -> float:
    floats = (
        name for name in carried(plan.tensors, plan.target.layout) if name.removesuffix(".weight") not in plan.formats
    )
    return quantized_size(plan) + sum(map(plan.tensors.float_size, floats)) + plan.vision_size


def _encoding_cost(plan: Plan, text: Text | None) -> Cost:
    """Of the vision part on the rows with images."""
    if not (text and text.image_share):
        return Cost(0, 0)
    tower, at_once = (
        sum(math.prod(plan.tensors.used[name].shape) for name in plan.tensors.towers),
        min(plan.threads, TOWERS_AT_ONCE),
    )
    tokens = text.images * _IMAGE_TOKENS if text.images else text.image_share * text.tokens
    seconds = 2 * tower * tokens * _PATCHES / _IMAGE_TOKENS / (flops_a_thread() * at_once)
    return Cost(5 + seconds, CLASS_BYTES + at_once * min(_ENCODING_BYTES, 10 * tower))


def _candidates_seconds(plan: Plan) -> float:
    """A budget rounds every matrix in each format that it could get. GGUF's types search for their scales."""

    def nanoseconds(fmt: Format) -> int:
        if not isinstance(fmt, BlockFormat):
            return 2
        return 15 if not str(fmt).startswith("iq") else 30 if fmt.bits == 4 else 150

    choices = plan.budget.choices if plan.budget else {}
    total = sum(own.count * nanoseconds(fmt) for own in plan.info.linears for fmt in choices.get(own.name, ()))
    return total * 1e-9 / plan.threads


def stage_costs(plan: Plan) -> dict[str, Cost]:
    info, quant, size, timing = plan.info, plan.settings.quant, weights_size(plan), plan.settings.benchmark
    a_token = 2 * info.active_parameters / (flops_a_thread() * plan.threads)  # seconds in a prompt
    decoding = size * info.active_parameters / info.parameters / 1.3e10  # seconds a generated token: memory bound
    scoring, blocks = plan.scoring, len(info.blocks)
    calibrate, tokens = Cost(0.5, 0.1e9), plan.calibration.tokens if plan.calibration else 0
    a_pass = pass_cost(info, tokens, plan.threads)
    if plan.calibration:
        calibrate = a_pass if plan.needs == "statistics" else Cost(5, CLASS_BYTES)
    logits = 4 * scoring.length * info.vocab_size
    passes = 2 * scoring.tokens + (6 if quant.activation_bits or quant.dynamic else 3) * scoring.length + 900
    if info.vision:  # four runs of an image prompt, with the tower's work as tokens of the language model
        tower = sum(math.prod(own["shape"]) for own in info.vision["tensors"].values())
        passes += int(4 * (_IMAGE_TOKENS + _PATCHES * tower / info.active_parameters))
    encoding, scored = (_encoding_cost(plan, text) for text in (plan.calibration, scoring))
    calibrate = Cost(calibrate.seconds + encoding.seconds, max(calibrate.memory, encoding.memory), disk=calibrate.disk)
    passes += int(2 * scoring.image_share * scoring.tokens)
    verify, floats = plan.settings.verify, plan.tensors.float_bytes
    long_prompt, answered = min(verify.long_prompt, info.max_positions), _ANSWERS * verify.answer_tokens
    passes += 2 * long_prompt + (plan.tasks.characters // 2 if plan.tasks else 0)  # two models, 4 characters a token
    answered += 2 * _TASK_TOKENS * plan.tasks.generations if plan.tasks else 0
    longest = max(scoring.length, long_prompt)
    times_source = plan.timing.time_source and memory_to_time(floats) < machine.free_memory()

    def timing_cost(weights: float) -> Cost:
        a_run = timing.prompt_tokens * a_token + 2 * timing.new_tokens * decoding * weights / size
        return Cost(3 + blocks * 0.1 + (timing.runs + 1) * a_run, 0.3e9 + 1.2 * weights)

    benchmark = timing_cost(size)
    if times_source:
        seconds = benchmark.seconds + timing_cost(floats).seconds + 2 + floats / _WRITTEN_A_SECOND
        benchmark = Cost(seconds, max(CLASS_BYTES, memory_to_time(floats)))
    quantize = plan.method.cost(info, quant, tokens, plan.threads)
    candidates = _candidates_seconds(plan)
    if plan.calibration and plan.calibration.normal_samples:
        quantize = with_normal(quantize, plan.method, plan.settings, info)
        candidates *= 2  # the normal build tries them too
    quantize = replace(quantize, seconds=quantize.seconds + candidates)
    if quant.has_ranges:
        quantize = replace(
            quantize, seconds=quantize.seconds + a_pass.seconds, memory=max(quantize.memory, a_pass.memory)
        )
    return {
        "load": Cost(1.5 + sum(plan.weight_files.values()) / (_HASHED_A_SECOND * min(plan.threads, 4)), 0.2e9),
        "calibrate": calibrate,
        "quantize": quantize,
        "export": Cost(2 + size / _WRITTEN_A_SECOND, CLASS_BYTES),
        "verify": Cost(
            15
            + blocks * 0.4
            + passes * a_token
            + (100 + answered) * decoding
            + 12 * 1e-9 * info.parameters
            + 2 * scored.seconds,
            CLASS_BYTES
            + max(4 * info.group_parameters, plan.target.layout.running_memory(info, size))
            + 8 * logits
            + 6 * longest**2  # attention's masks
            + 4 * activation_bytes(info, longest),
        ),
        "benchmark": benchmark,
    }
