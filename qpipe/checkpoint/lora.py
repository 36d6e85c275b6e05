"""A PEFT LoRA adapter: its settings, and its tensors as updates to the base model's weights."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from qpipe.checkpoint.tensors import FLOAT_TYPES, TensorInfo
from qpipe.errors import Findings, Refusal, refusal, some_of
from qpipe.support.files import Json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MERGE_IN_PEFT = "merge it with PEFT's merge_and_unload() and save the model."
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_WRAPPING = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
_OTHER_MATHS = (
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
    "trainable_token_indices",
    "lora_bias",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Update:
    """weight += scale * left @ right; with DoRA each row then gets its length from `lengths`."""

    left: TensorInfo
    right: TensorInfo
    scale: float
    lengths: TensorInfo | None = None


@dataclass(frozen=True)
class Adapter:
    """By tensor name, as the base model has it."""

    updates: dict[str, Update] = field(default_factory=dict)
    replaced: dict[str, TensorInfo] = field(default_factory=dict)


def is_lora(name: str) -> bool:
    return any(part.startswith("lora_") or part == "base_layer" for part in name.split("."))


def check_settings(settings: Json) -> None:
    findings = Findings()
    if settings.get("peft_type") != "LORA":
        findings.refuse(f"{ADAPTER_CONFIG} has peft_type {settings.get('peft_type')!r}, not LORA.", MERGE_IN_PEFT)
    used = [key for key in _OTHER_MATHS if settings.get(key)]
    if str(settings.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        used.append("init_lora_weights")
    if used:
        findings.refuse(f"{ADAPTER_CONFIG} sets {', '.join(used)}, which qpipe does not merge.", MERGE_IN_PEFT)
    findings.raise_problems()


def read_adapter(tensors: dict[str, TensorInfo], settings: Json) -> Adapter:
    factors: dict[str, dict[str, TensorInfo]] = {}
    adapter = Adapter()
    for stored, info in tensors.items():
        name = stored.removeprefix(_PREFIX)
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2]] = info
        elif ".original_module." not in name:
            adapter.replaced[_WRAPPING.sub("", name)] = info
    for module, own in factors.items():
        adapter.updates[f"{module}.weight"] = _update(module, own, settings)
    return adapter


def _update(module: str, factors: dict[str, TensorInfo], settings: Json) -> Update:
    if not all(info.dtype in FLOAT_TYPES and len(info.shape) == 2 - (key[0] == "m") for key, info in factors.items()):
        raise _damaged(module)
    if set(factors) - {"magnitude_vector"} == {"A", "B"}:
        left, right = factors["B"], factors["A"]
    elif set(factors) == {"embedding_A", "embedding_B"}:
        left, right = _transposed(factors["embedding_A"]), _transposed(factors["embedding_B"])
    else:
        cause = (
            f"the adapter has {some_of([f'lora_{key}' for key in factors])} for {module}, which is not one LoRA pair."
        )
        raise refusal(cause, f"fetch it again, or {MERGE_IN_PEFT}")
    rank, alpha = (
        _setting(settings, "r", "rank_pattern", module),
        _setting(settings, "lora_alpha", "alpha_pattern", module),
    )
    if not left.shape[1] == right.shape[0] == rank:
        raise _damaged(module)
    return Update(
        left, right, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank), factors.get("magnitude_vector")
    )


def _damaged(module: str) -> Refusal:
    return refusal(f"the adapter's tensors for {module} do not fit {ADAPTER_CONFIG}.", "fetch the adapter again.")


def _transposed(info: TensorInfo) -> TensorInfo:
    return replace(info, shape=info.shape[::-1], strides=(info.strides or (info.shape[1], 1))[::-1])


def _setting(settings: Json, key: str, patterns: str, module: str) -> float:
    """A module's rank or alpha: that of the first pattern that ends its name, else the general one."""
    try:
        own = (
            value
            for ending, value in (settings.get(patterns) or {}).items()
            if re.fullmatch(rf"(.*\.)?({ending})", module)
        )
        value: Any = next(own, settings.get(key, 8))
    except (AttributeError, re.error):
        value = None
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise refusal(f"{ADAPTER_CONFIG} has no valid {key} for {module}.", "correct the file.")
    return value
