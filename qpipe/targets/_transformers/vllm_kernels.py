"""Which kernel vLLM gives each layer on a device, or why it has none. tests/test_vllm.py holds this against vLLM."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from qpipe.errors import Problem
from qpipe.formats import PER_ROW, Format, Fp4Format, Fp8Format, IntegerFormat
from qpipe.model.info import FLOAT_ROLES, Linear, ModelInfo
from qpipe.targets.gpus import FIRST_WITH_FP4, FIRST_WITH_FP8

CPU, HOPPER = 0, 90
GROUPS = (128, 64, 32)  # that the fast kernels take, besides whole rows


@dataclass(frozen=True)
class Share:
    """What one rank holds of the layers that vLLM joins."""

    label: str
    outputs: tuple[int, ...]
    inputs: int
    is_expert: bool
    hidden: int


def splits_inputs(info: ModelInfo, linear: Linear) -> bool:
    """The layers that write to the residual stream do; the others' outputs are split."""
    return linear.shape[0] == info.hidden_size and len(info.fused_with(linear)) == 1


def largest_group(info: ModelInfo, ranks: int) -> int | None:
    """That every rank's share of the inputs holds whole. A few small layers of an odd width stay float anyway."""
    layers = [own for block in info.by_block for own in block if own.role not in FLOAT_ROLES and own.shape[1] % 32 == 0]
    common = math.gcd(*(own.shape[1] // (ranks if splits_inputs(info, own) else 1) for own in layers))
    return next((size for size in GROUPS if layers and common % size == 0), None)


def shares(info: ModelInfo, formats: dict[str, Format], ranks: int, kv_ranks: int) -> Iterator[tuple[Share, Format]]:
    """Each kind once. Keys and values are split among `kv_ranks` only, and the others hold copies."""
    found = dict[tuple[Share, Format], None]()
    for joined in (own for own in info.groups.values() if own[0].name in formats and own[0].expert in (None, 0)):
        first = joined[0]
        by_outputs, by_inputs = (1, ranks) if splits_inputs(info, first) else (ranks, 1)
        parts = (by_outputs, kv_ranks, kv_ranks) if len(joined) == 3 else (by_outputs,) * len(joined)
        outputs = tuple(own.shape[0] // count for own, count in zip(joined, parts, strict=True))
        share = Share(first.label, outputs, first.shape[1] // by_inputs, first.expert is not None, info.hidden_size)
        found[share, formats[first.name]] = None
    return iter(found)


def kernel_for(share: Share, fmt: Format, rounds_inputs: bool, capability: int) -> str | Problem:
    if share.inputs % (unit := _unit(fmt)) or (isinstance(fmt, Fp8Format) and _cuts_tiles(share, unit)):
        cause = f"a rank's share of {share.label} does not hold whole groups of {unit}."
        size = next((own for own in GROUPS if share.inputs % own == 0), PER_ROW)
        other = "use quant=fp8_dynamic" if isinstance(fmt, Fp8Format) else f"set quant.group_size={size}"
        return Problem(cause, "lower target.tp." if isinstance(fmt, Fp4Format) else f"{other}, or lower target.tp.")
    if capability == CPU:
        return _on_cpu(share, fmt, rounds_inputs)
    if isinstance(fmt, IntegerFormat) and not rounds_inputs:
        return (_integer_experts if share.is_expert else _integers)(share, fmt, capability)
    if isinstance(fmt, Fp4Format):
        return _fp4(share, fmt, capability)
    if isinstance(fmt, Fp8Format):
        return _fp8(share, fmt, capability)
    return "Triton" if share.is_expert else "CUTLASS"


def _unit(fmt: Format) -> int:
    return 1 if getattr(fmt, "group_size", None) == PER_ROW else fmt.group(1)


def _cuts_tiles(share: Share, tile: int) -> bool:
    return any(own % tile for own in share.outputs) and (share.is_expert or len(share.outputs) > 1)


def _marlin_takes(fmt: IntegerFormat) -> bool:
    return (fmt.bits == 4 or (fmt.bits == 8 and fmt.symmetric)) and fmt.group_size in (PER_ROW, *GROUPS)


def _integers(share: Share, fmt: IntegerFormat, capability: int) -> str | Problem:
    if fmt.group_size not in (PER_ROW, *GROUPS):
        cause = f"its fast kernels take groups of 32, 64 or 128, and not of {fmt.group_size}."
        return Problem(cause, "set quant.group_size to one of those, or to -1 for whole rows.")
    if any(own * fmt.bits % 32 for own in (share.inputs, *(() if fmt.symmetric else share.outputs))):
        cause = f"a rank's share of {share.label} does not fill words of {fmt.bits}-bit codes."
        return Problem(cause, "use quant=int8, or lower target.tp.")
    if capability != HOPPER:
        return "Marlin" if _marlin_takes(fmt) else "Humming"
    fits = fmt.bits in (4, 8) and fmt.group_size != 32 and not (share.inputs % 64 or sum(share.outputs) % 128)
    return "Machete" if fits else "Humming"


def _integer_experts(share: Share, fmt: IntegerFormat, capability: int) -> str | Problem:
    has_marlin = _marlin_takes(fmt) and share.hidden % 128 == 0
    if fmt.group_size not in GROUPS and not (has_marlin and capability != HOPPER):
        return Problem("it takes experts in groups of 32, 64 or 128.", "set quant.group_size=64.")
    if not fmt.symmetric and not has_marlin:
        cause = "it takes experts with zero points only at 4 bits, and with a hidden size of 128n."
        return Problem(cause, "set quant.symmetric=true.")
    if fmt.symmetric and capability == HOPPER:
        return "Humming"
    return "Marlin" if has_marlin else "Triton" if fmt.bits in (4, 8) else "Humming"


def _fp4(share: Share, fmt: Fp4Format, capability: int) -> str | Problem:
    if capability < 80 and not fmt.has_global_scale:
        return Problem("it runs MXFP4 from sm_80 on.", "use quant=nvfp4a16.")
    if capability >= FIRST_WITH_FP4 and (fmt.rounds_inputs or (share.is_expert and not fmt.has_global_scale)):
        return "CUTLASS"
    is_humming = capability == HOPPER and (fmt.has_global_scale or not share.is_expert)
    return "Humming" if is_humming else "Marlin"


def _fp8(share: Share, fmt: Fp8Format, capability: int) -> str:
    if share.is_expert:
        is_grouped = HOPPER <= capability < 110 and fmt.scope != "block"
        return "Marlin" if capability < FIRST_WITH_FP8 else "CUTLASS" if is_grouped else "Triton"
    if capability < FIRST_WITH_FP8:
        return "Humming"
    return "Marlin" if fmt.scope == "block" and capability < HOPPER else "CUTLASS"


def _on_cpu(share: Share, fmt: Format, rounds_inputs: bool) -> str | Problem:
    is_int4 = isinstance(fmt, IntegerFormat) and fmt.bits == 4
    is_w8a8 = isinstance(fmt, IntegerFormat) and rounds_inputs
    if isinstance(fmt, Fp8Format) and fmt.scope != "block" and not share.is_expert:
        return "torch"
    if not (is_int4 or is_w8a8):
        what = "experts" if share.is_expert else "kernel"
        return Problem(
            f"it has no {what} for {fmt} on a CPU.", f"use quant={'w8a8_dynamic' if fmt.bits == 8 else 'int4_sym'}."
        )
    if (is_int4 or share.is_expert) and (share.inputs % 32 or sum(share.outputs) % 32):
        cause = f"on a CPU it needs 32n inputs and outputs, unlike a rank's share of {share.label}."
        return Problem(cause, "use quant=w8a8_dynamic, or lower target.tp.")
    if share.is_expert and is_int4 and not (getattr(fmt, "symmetric", True) and getattr(fmt, "group_size", 0) > 32):
        return Problem("on a CPU it takes 4-bit experts in symmetric groups of 64 or 128.", "use quant=w8a8_dynamic.")
    return "AMX" if share.is_expert else "WNA16" if is_int4 else "oneDNN"


def kernels_of(
    info: ModelInfo, formats: dict[str, Format], is_w8a8: bool, capability: int, ranks: int = 1, kv_ranks: int = 1
) -> dict[str, list[str]] | Problem:
    """The labels of the layers, by kernel."""
    found: dict[str, dict[str, None]] = {}
    if str(info.class_type).startswith("llama4") and not all(
        getattr(own, "symmetric", True) for own in formats.values()
    ):
        return Problem(
            "it reorders Llama 4's queries and keys, and not their zero points.", "set quant.symmetric=true."
        )
    for share, fmt in shares(info, formats, ranks, kv_ranks):
        kernel = kernel_for(share, fmt, is_w8a8 or fmt.input_rounding is not None, capability)
        if isinstance(kernel, Problem):
            return kernel
        found.setdefault(kernel, {})["experts" if share.is_expert else share.label] = None
    return {kernel: list(labels) for kernel, labels in found.items()}
