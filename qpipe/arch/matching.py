"""Accounts for every tensor of a checkpoint: used, listed as dropped, or refused. Nothing is filled in."""

from dataclasses import dataclass, field

from qpipe.arch.naming import laid_out, matches, own_names
from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.lora import Update
from qpipe.checkpoint.tensors import BLOCK_DTYPES, FLOAT_TYPES, TensorInfo
from qpipe.errors import Findings, refusal, some_of
from qpipe.support.files import Json

_QUANTIZED_ENDINGS = ("qweight", "qzeros", "SCB", "weight_scale", "weight_scale_inv", "weight_packed", "absmax")
_READABLE = (*FLOAT_TYPES, *BLOCK_DTYPES)
_OTHER_HEADS = ("mtp", "v_head", "value_head", "score", "multiple_choice_head", "medusa_head")  # they read the model


@dataclass(frozen=True)
class TensorMap:
    used: dict[str, TensorInfo]  # by the spec's names
    dropped: tuple[str, ...]
    tied_copy: TensorInfo | None  # a head stored although the config ties it; `load` compares the two
    vision: tuple[str, ...] = ()
    updates: dict[str, Update] = field(default_factory=dict)  # a LoRA adapter's, by the weight that each changes

    def infos(self) -> list[TensorInfo]:
        """Every tensor that is read."""
        factors = [info for update in self.updates.values() for info in (update.left, update.right, update.lengths)]
        return [info for info in (*self.used.values(), self.tied_copy, *factors) if info]


def refuse_derived(config: Json, tensors: dict[str, TensorInfo]) -> None:
    """Refuse what is not a plain float model: casting such tensors would give nonsense."""
    signs = [name for name, info in tensors.items() if name.endswith(_QUANTIZED_ENDINGS) or info.dtype[:2] == "F8"]
    if config.get("quantization_config"):
        signs.insert(0, "quantization_config in config.json")
    if signs:
        raise refusal(f"the checkpoint is already quantized ({some_of(signs, 2)}).", "use its float release.")


def _place(spec: ModelSpec, tensors: dict[str, TensorInfo]) -> tuple[TensorMap, dict[str, list[str]]]:
    """The map, and the tensors that do not fit, by the kind of fault."""
    expected = {name: shape for module in spec.modules() for name, shape in module.tensors.items()}
    vision = {name for name in tensors if matches(name, spec.names.vision)}
    names, head = own_names(spec, [name for name in tensors if name not in vision]), spec.ends["head"].weight
    left = laid_out(spec, {own: tensors[name] for name, own in names.items()})
    tied_copy = left.pop(head, None) if spec.tied else None
    if tied_copy and spec.embedding.weight not in left:
        left[spec.embedding.weight], tied_copy = tied_copy, None
    used = {name: left.pop(name) for name in expected if name in left}
    checked = used | ({head: tied_copy} if tied_copy else {})
    faults = {
        "missing": [name for name in expected if name not in used],
        "misshapen": [
            f"{name} is {list(info.shape)}, not {list(shape)}"
            for name, info in checked.items()
            if info.shape != (shape := expected.get(name, spec.embedding.shape))
        ],
        "mistyped": [f"{name} is {info.dtype}" for name, info in checked.items() if info.dtype not in _READABLE],
        "unknown": [name for name in sorted(left) if not _is_spare(spec, name)],
    }
    return TensorMap(used, tuple(sorted(left)), tied_copy, tuple(sorted(vision))), faults


def _is_spare(spec: ModelSpec, name: str) -> bool:
    """Whether the logits are known not to depend on a tensor."""
    blocks, _, _ = spec.names.block.partition("{i}")
    number = name.removeprefix(blocks).partition(".")[0] if name.startswith(blocks) else ""
    is_past_the_end = number.isdecimal() and int(number) >= spec.num_layers
    owner = name.removeprefix(spec.names.optional_prefix).partition(".")[0]
    return is_past_the_end or owner in _OTHER_HEADS or matches(name, spec.names.buffers)


def misfits(spec: ModelSpec, tensors: dict[str, TensorInfo]) -> list[str]:
    faults = _place(spec, tensors)[1]
    unplaced = [f"{name} has no place" for name in faults["unknown"]]
    return [*unplaced, *faults["misshapen"], *(f"{name} is absent" for name in faults["missing"])]


def match_tensors(spec: ModelSpec, tensors: dict[str, TensorInfo]) -> TensorMap:
    (placed, faults), findings = _place(spec, tensors), Findings()
    if missing := faults["missing"]:
        fix = f"fetch the checkpoint again, or check that config.json and the mapping {spec.family} belong to it."
        if missing == [spec.ends["head"].weight]:
            fix = "if the head shares the embedding, set tie_word_embeddings to true in config.json."
        findings.refuse(f"the checkpoint has no {some_of(missing)}.", fix)
    if misshapen := faults["misshapen"]:
        findings.refuse(f"tensors do not fit config.json: {some_of(misshapen)}.", "use this model's own config.json.")
    if mistyped := faults["mistyped"]:
        findings.refuse(f"weights must be BF16, F16 or F32: {some_of(mistyped)}.", "use the model's float release.")
    if unknown := faults["unknown"]:
        cause = f"the mapping {spec.family} has no place for {some_of(unknown)}."
        fix = "check config.json's bias settings, or use a mapping for this family; its names.buffers drops a tensor."
        findings.refuse(cause, fix)
    findings.raise_problems()
    return placed


def note_dropped(spec: ModelSpec, tensors: TensorMap, findings: Findings) -> None:
    if any(name.startswith(f"{spec.block_name(spec.num_layers)}.") for name in tensors.dropped):
        findings.note(
            f"WARNING: the checkpoint has more blocks than the {spec.num_layers} in config.json. The rest are dropped, "
            "as in transformers, and the build is verified against the shortened model."
        )
    if tensors.dropped:
        findings.note(f"dropped, as the model does not compute with them: {some_of(tensors.dropped, 6)}.")
