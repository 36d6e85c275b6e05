"""What TensorRT-LLM can load and run, by layout, device and number of ranks."""

from collections.abc import Callable

from qpipe.config.schema import QuantSettings, Settings
from qpipe.errors import Findings
from qpipe.formats import Format
from qpipe.model.info import ModelInfo
from qpipe.model.mapped.spec import ModelSpec
from qpipe.targets._transformers import accepts
from qpipe.targets.gpus import FIRST_WITH_FP4, FIRST_WITH_FP8, capability_of, refuse_unknown
from qpipe.targets.tensorrt_llm.classes import CLASSIC, ONLY_IN_VLLM, UNIFIED, misfits

OLDEST = 80
AWQ_GROUPS = (64, 128)


def check_recipe(quant: QuantSettings, device: str, findings: Findings) -> None:
    _check_device(device, quant, findings)
    if not (quant.fp8 or (quant.bits == 4 and quant.symmetric)) or quant.block:
        cause = f"TensorRT-LLM builds hold FP8 or symmetric 4-bit weights, which quant={quant.name} is not."
        findings.refuse(cause, "use quant=fp8, fp8_dynamic, nvfp4, int4_sym or int4_awq.")
    else:
        accepts.check_recipe(quant, "TensorRT-LLM", findings)
        accepts.refuse_mixing(quant, "TensorRT-LLM", findings)


def check_model(spec: ModelSpec, findings: Findings) -> None:
    if spec.family == "gguf":
        findings.refuse("a GGUF source builds only for GGUF and OpenVINO.", "start from the model's own checkpoint.")
    elif spec.transformers_type not in (known := {*UNIFIED, *CLASSIC}):
        cause = f"qpipe knows no class of TensorRT-LLM for this model; it has those for {', '.join(sorted(known))}."
        findings.refuse(cause, "see `qpipe list`.")


def _check_device(device: str, quant: QuantSettings, findings: Findings) -> None:
    if (number := capability_of(device)) is None:
        refuse_unknown(device, findings)
    elif number < OLDEST:
        findings.refuse(f"TensorRT-LLM needs sm_{OLDEST} or later, and {device} is sm_{number}.", "set target=gptq.")
    elif number < FIRST_WITH_FP8 and (quant.fp8 or quant.kv_cache == "fp8"):
        cause = f"target.device={device} (sm_{number}) has no FP8, which came with sm_{FIRST_WITH_FP8}."
        findings.refuse(cause, "use quant=int4_awq with no FP8 KV cache, or a device such as l40s or h100.")
    elif number < FIRST_WITH_FP4 and quant.fp4 and quant.dynamic:
        cause = f"target.device={device} (sm_{number}) has no 4-bit products, which came with sm_{FIRST_WITH_FP4}."
        findings.refuse(cause, "use quant=nvfp4a16 or quant=int4_awq, or a device such as b200 or rtx5090.")


def check_formats(info: ModelInfo, formats: dict[str, Format], settings: Settings, findings: Findings) -> None:
    spec = info.mapped
    accepts.check_fused(info, formats, settings.quant, findings)
    (_check_classic if settings.target.layout == "classic" else _check_unified)(spec, settings, findings)
    if len(set(formats.values())) > 1 and settings.quant.fp8:
        cause = "a TensorRT-LLM build has one format, and not all these layers fill tiles of 128 x 128."
        findings.refuse(cause, "use quant=fp8_dynamic, or set target=compressed_tensors.")
    if settings.quant.fp4 == "mxfp4" and any(own.expert is None for own in info.linears if own.name in formats):
        findings.note(
            "WARNING: TensorRT-LLM is known to run MXFP4 with float inputs in experts only, and vLLM takes none in "
            "this layout. Use quant=nvfp4a16, or list the other layers in quant.ignored."
        )
    group = next((fmt.group_size for fmt in accepts.integer_formats(formats) if fmt.bits == 4), None)
    if group and settings.target.layout == "unified":
        _check_unified_integers(info, formats, findings)
    if group is not None and group not in AWQ_GROUPS:
        cause = f"TensorRT-LLM's 4-bit kernels take groups of 64 or 128, and this build would have {group}."
        findings.refuse(cause, "set quant.group_size to one of those if it divides the widths, or use quant=fp8.")
    elif group:
        accepts.check_widths(info, formats, (8, group), "TensorRT-LLM", findings)
    else:
        accepts.check_widths(info, formats, (16, 16), "TensorRT-LLM", findings)
    group = next((fmt.group(0) for fmt in formats.values()), None) if group in (None, *AWQ_GROUPS) else None
    _check_ranks(spec, settings, group, findings)


def _check_unified_integers(info: ModelInfo, formats: dict[str, Format], findings: Findings) -> None:
    fix = "use quant=fp8, or set target=vllm."
    if any(own.expert is not None and own.name in formats for own in info.linears):
        findings.refuse(
            "TensorRT-LLM runs 4-bit integer experts only with 8-bit inputs, which qpipe does not write.", fix
        )
    if info.mapped.transformers_type == "phi3":
        findings.refuse("TensorRT-LLM cuts Phi-3's fused layers by row, and 4-bit ones have half the rows.", fix)


def _check_unified(spec: ModelSpec, settings: Settings, findings: Findings) -> None:
    quant = settings.quant
    if spec.transformers_type in ONLY_IN_VLLM:
        lack = f"TensorRT-LLM has no class for {spec.family} in the unified layout"
        if quant.fp8 or quant.fp4 == "nvfp4":
            findings.note(f"WARNING: {lack}: this build is for vLLM. For TensorRT-LLM set target.layout=classic.")
        else:
            findings.refuse(f"{lack}.", "set target.layout=classic.")
    if spec.transposed and (quant.fp4 or quant.dynamic):
        cause = (
            f"vLLM turns {spec.family}'s matrices as it loads, which the scales of quant={quant.name} do not follow."
        )
        findings.refuse(cause, "use quant=fp8.")
    if quant.kv_cache == "int8":
        findings.note(
            "WARNING: no runtime is known to read INT8 KV scales in the unified layout; the classic one has them."
        )
    if settings.target.tp * settings.target.pp > 1:
        findings.note("the unified layout has no rank files: give target.tp and target.pp to the runtime as it loads.")


def _check_classic(spec: ModelSpec, settings: Settings, findings: Findings) -> None:
    kind = CLASSIC.get(str(spec.transformers_type))
    if settings.quant.fp4 or settings.quant.dynamic:
        cause = (
            f"the classic layout is written for quant=fp8 and 4-bit integers, and not for quant={settings.quant.name}."
        )
        findings.refuse(cause, "remove target.layout.")
    if kind is None:
        cause = f"the classic layout is written for {', '.join(CLASSIC)}, and not for {spec.family}."
        findings.refuse(cause, "remove target.layout.")
        return
    if differences := misfits(spec, kind):
        cause = f"TensorRT-LLM's {kind.architecture} differs from this model in {' and '.join(differences)}."
        findings.refuse(cause, "remove target.layout, or choose another target.")
    if settings.target.pp > 1 and settings.quant.ignored:
        cause = "pipeline stages number their blocks anew, so the runtime would leave other layers float."
        findings.refuse(cause, "remove quant.ignored or target.pp.")
    if settings.target.pp > 1 and not kind.has_pipeline:
        findings.refuse(
            f"TensorRT-LLM's {kind.architecture} has no pipeline stages.", "use target.tp in place of target.pp."
        )
    if min(window or spec.max_positions for window in spec.windows) < spec.max_positions:
        sizes = list(dict.fromkeys(window or spec.max_positions for window in spec.windows))
        listed = sizes[0] if len(sizes) == 1 else [window or spec.max_positions for window in spec.windows]
        advice = f"run the engine with max_attention_window_size={listed}"
        findings.note(f"WARNING: the classic layout stores no sliding window: {advice}.")


def _check_ranks(spec: ModelSpec, settings: Settings, group: int | None, findings: Findings) -> None:
    """A rank's share of a layer's inputs must hold whole groups, or whole runs of 16 for FP8."""
    writers = {own.shape[1] for own in spec.matrices() if own.kind in ("attention_out", "down", "expert_down")}
    heads, kv_heads, unit = spec.num_heads, spec.num_kv_heads, group or 16

    def obstacle(tp: int) -> str | None:
        if heads % tp or (kv_heads % tp and tp % kv_heads):
            return f"does not divide the {heads} heads and {kv_heads} KV heads"
        unfit = [width for width in sorted(writers) if width % (tp * unit) and tp > 1]
        return f"does not cut {unfit[0]} inputs into multiples of {unit}" if unfit else None

    def fitting(fits: Callable[[int], bool], most: int) -> str:
        return ", ".join(str(count) for count in range(1, most + 1) if fits(count))

    tp, pp, layers = settings.target.tp, settings.target.pp, spec.num_layers
    if reason := obstacle(tp):
        findings.refuse(
            f"target.tp={tp} {reason}.", f"set it to one of: {fitting(lambda own: not obstacle(own), heads)}."
        )
    if layers % pp:
        fix = f"set it to one of: {fitting(lambda own: layers % own == 0, layers)}."
        findings.refuse(f"target.pp={pp} does not divide the {layers} blocks.", fix)
