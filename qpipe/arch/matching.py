"""Accounts for every tensor of a checkpoint: used, listed as dropped, or refused. Nothing is filled in."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.tensors import FLOAT_TYPES, TensorInfo
from qpipe.errors import Findings, refusal, some_of
from qpipe.support.files import Json

_QUANTIZED_ENDINGS = ("qweight", "qzeros", "SCB", "weight_scale", "weight_scale_inv", "weight_packed", "absmax")
_LORA_PARTS = {"lora_A", "lora_B", "base_layer"}


@dataclass(frozen=True)
class TensorMap:
    used: dict[str, TensorInfo]  # by the spec's names
    dropped: tuple[str, ...]
    tied_copy: TensorInfo | None  # a head stored although the config ties it; `load` compares the two


def refuse_derived(config: Json, tensors: dict[str, TensorInfo]) -> None:
    """Refuse what is not a plain float model: casting such tensors would give nonsense."""
    signs = [name for name, info in tensors.items() if name.endswith(_QUANTIZED_ENDINGS) or info.dtype[:2] == "F8"]
    if config.get("quantization_config"):
        signs.insert(0, "quantization_config in config.json")
    if signs:
        raise refusal(f"the checkpoint is already quantized ({some_of(signs, 2)}).", "use its float release.")
    if lora := [name for name in tensors if _LORA_PARTS & set(name.split("."))]:
        cause = f"the checkpoint holds LoRA tensors that are not merged ({some_of(lora, 2)})."
        raise refusal(cause, "merge them with PEFT's merge_and_unload() and save the model again.")


def match_tensors(spec: ModelSpec, tensors: dict[str, TensorInfo]) -> TensorMap:
    findings, prefix = Findings(), spec.names.optional_prefix
    expected = {name: shape for module in spec.modules() for name, shape in module.tensors.items()}
    head = f"{spec.names.head}.weight"
    bare = not any(name.startswith(prefix) for name in tensors)  # saved from the base model's class
    left = {prefix + name if bare and not name.startswith(spec.names.head) else name: i for name, i in tensors.items()}
    tied_copy = left.pop(head, None) if spec.tied else None
    if tied_copy and spec.embedding.weight not in left:
        left[spec.embedding.weight], tied_copy = tied_copy, None
    used = {name: left.pop(name) for name in expected if name in left}

    if missing := [name for name in expected if name not in used]:
        fix = "fetch the checkpoint again, or check that config.json and arch= belong to it."
        if missing == [head]:
            fix = "if the head shares the embedding, set tie_word_embeddings to true in config.json."
        findings.refuse(f"the checkpoint has no {some_of(missing)}.", fix)
    checked = used | ({head: tied_copy} if tied_copy else {})
    if misshapen := [
        f"{name} is {list(info.shape)}, not {list(shape)}"
        for name, info in checked.items()
        if info.shape != (shape := expected.get(name, spec.embedding.shape))
    ]:
        findings.refuse(f"tensors do not fit config.json: {some_of(misshapen)}.", "use this model's own config.json.")
    if mistyped := [f"{name} is {info.dtype}" for name, info in checked.items() if info.dtype not in FLOAT_TYPES]:
        findings.refuse(f"weights must be BF16, F16 or F32: {some_of(mistyped)}.", "use the model's float release.")

    # A spare tensor inside a module or a block would take part in its maths. One elsewhere does not.
    owners = [
        spec.names.embedding,
        spec.names.final_norm,
        spec.names.head,
        *map(spec.block_name, range(spec.num_layers)),
    ]
    inside = tuple(f"{owner}." for owner in owners)
    if unknown := [
        name
        for name in sorted(left)
        if name.startswith(inside) and not any(fnmatchcase(name, pattern) for pattern in spec.names.buffers)
    ]:
        cause = f"the mapping {spec.family} has no place for {some_of(unknown)}."
        findings.refuse(cause, "check config.json's bias settings, or use a mapping for this model's family.")
    findings.raise_problems()
    return TensorMap(used, tuple(sorted(left)), tied_copy)


def note_dropped(spec: ModelSpec, tensors: TensorMap, findings: Findings) -> None:
    if any(name.startswith(f"{spec.block_name(spec.num_layers)}.") for name in tensors.dropped):
        findings.note(
            f"WARNING: the checkpoint has more blocks than the {spec.num_layers} in config.json. The rest are dropped, "
            "as in transformers, and the build is verified against the shortened model."
        )
    if tensors.dropped:
        findings.note(f"dropped, as the model does not compute with them: {some_of(tensors.dropped, 6)}.")
