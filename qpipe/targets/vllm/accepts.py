"""What vLLM serves on `target.device` with `target.tp` ranks."""

from qpipe.config.schema import QuantSettings, Settings
from qpipe.errors import Findings, Problem, some_of
from qpipe.model.info import FLOAT_ROLES, ModelInfo
from qpipe.support.files import read_json
from qpipe.targets import gpus
from qpipe.targets._transformers.runtimes import in_vllm_by_type
from qpipe.targets._transformers.vllm_kernels import CPU, kernels_of, splits_inputs
from qpipe.targets._transformers.vllm_types import vllm_types
from qpipe.targets.base import Loading, Request, check_absent_runtime
from qpipe.targets.vllm import environment

OLDEST = 75
_WIDER_WINDOWS = ("cohere2", "cohere2_moe")
_HEADS = {"heads": ("num_attention_heads", "n_head", "n_heads"), "KV heads": ("num_key_value_heads",)}


def capability_of(device: str) -> int | None:
    return CPU if device == "cpu" else gpus.capability_of(device)


def exact_context(info: ModelInfo) -> int:
    """The tokens up to which vLLM computes what transformers does."""
    return min([info.max_positions, *filter(None, info.mixing.windows if info.class_type in _WIDER_WINDOWS else ())])


def has_stand_ins(info: ModelInfo) -> bool:
    return vllm_types().name_of(info) in vllm_types().runs


def check_model(info: ModelInfo, findings: Findings) -> None:
    if info.class_type and not (found := in_vllm_by_type("compressed_tensors", info)).loads:
        cause = f"vLLM {vllm_types().vllm} is not known to serve this model: {found.detail}."
        untried = "set target=compressed_tensors for the same files, and try them in vLLM yourself."
        findings.refuse(cause, untried if found.loads is None else "serve it with another runtime.")
    elif (length := exact_context(info)) < info.max_positions:
        findings.note(
            f"vLLM's sliding window is one token wider than transformers', so verify stops at {length} tokens."
        )


def check_setup(settings: Settings, findings: Findings) -> None:
    device, vllm = settings.target.device, environment.find()
    if (capability := capability_of(device)) is None:
        gpus.refuse_unknown(device, findings, ("cpu",))
    elif device != "cpu" and capability < OLDEST:
        findings.refuse(
            f"vLLM needs sm_{OLDEST} or later, and {device} is sm_{capability}.",
            "set target=llama.cpp target.device=gpu.",
        )
    if vllm and vllm.is_usable:
        if not vllm.device:
            findings.note("vLLM has no device here, so verify runs it with stand-ins for its kernels, untimed.")
        return
    cause, fix = "verify runs vLLM, which is not installed", "run `qpipe setup vllm`"
    if vllm:
        cause = f"vLLM {vllm.version} on the PATH has no device here, and the stand-ins fit {environment.VERSION} only"
        fix = f"take it off the PATH, and {fix}"
    check_absent_runtime(cause, fix, settings, findings)


def _heads(request: Request) -> dict[str, int]:
    if request.info and (spec := request.info.spec):
        return {"heads": spec.num_heads, "KV heads": spec.num_kv_heads}
    config = read_json(request.source.folder / "config.json") if request.source else {}
    config = config.get("text_config") or config
    return {what: config[key] for what, keys in _HEADS.items() for key in keys if isinstance(config.get(key), int)}


def _uneven(info: ModelInfo, heads: dict[str, int], ranks: int) -> str | None:
    """Ranks beyond the KV heads hold copies of them."""
    for what, count in heads.items():
        if count % ranks and (what == "heads" or ranks % count):
            return f"the {count} {what}"
    split = (
        own for block in info.by_block for own in block if splits_inputs(info, own) and own.role not in FLOAT_ROLES
    )
    return next((f"the {own.shape[1]} inputs of {own.label}" for own in split if own.shape[1] % ranks), None)


def _kernels(request: Request, capability: int) -> dict[str, list[str]] | Problem:
    assert request.info and request.formats
    ranks, is_w8a8 = request.settings.target.tp, bool(request.settings.quant.activation_bits)
    kv_ranks = min(ranks, _heads(request).get("KV heads", ranks))
    return kernels_of(request.info, request.formats, is_w8a8, capability, ranks, kv_ranks)


def check_formats(info: ModelInfo, request: Request, findings: Findings) -> None:
    quant, target, heads = request.settings.quant, request.settings.target, _heads(request)
    if what := _uneven(info, heads, target.tp):
        fitting = (str(own) for own in range(1, heads.get("heads", 8) + 1) if not _uneven(info, heads, own))
        findings.refuse(f"target.tp={target.tp} does not divide {what}.", f"set it to one of: {', '.join(fitting)}.")
    elif (capability := capability_of(target.device)) is not None:
        found = _kernels(request, capability)
        if isinstance(found, Problem):
            findings.refuse(f"vLLM cannot serve quant={quant.name} on {target.device}: {found.cause}", found.fix)
        elif capability == CPU and quant.has_budget:
            findings.refuse("a budget can choose 8-bit weights, which vLLM has no kernel for on a CPU.", "remove it.")
        else:
            _note_inputs(quant, target.device, capability, found, findings)


def _note_inputs(
    quant: QuantSettings, device: str, capability: int, kernels: dict[str, list[str]], findings: Findings
) -> None:
    if not quant.is_weights_only and {"Marlin", "Humming"} & set(kernels):
        findings.note(f"on {device} vLLM leaves the inputs in 16 bits: the build is small, but its products no faster.")
    if quant.fp4 == "mxfp4" and capability >= gpus.FIRST_WITH_FP4:
        findings.note(f"WARNING: on {device} vLLM rounds MXFP4's inputs to 4 bits too. quant=nvfp4a16 keeps them.")
    if "AMX" in kernels:
        findings.note("WARNING: vLLM runs quantized experts only on CPUs with AMX.")


def loading(request: Request) -> Loading:
    """Of a request that was accepted."""
    target = request.settings.target
    found = _kernels(request, capability_of(target.device) or CPU)
    assert isinstance(found, dict)
    named = (kernel + f" for {some_of(labels, 3)}" * (len(found) > 1) for kernel, labels in found.items())
    return Loading(True, f"for {target.device}{f' x {target.tp}' * (target.tp > 1)}: {'; '.join(named)}")
