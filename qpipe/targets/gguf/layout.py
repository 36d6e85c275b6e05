"""A model's blueprint, and the tensors in it for a model that has a mapping."""

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.model.info import FLOAT_ROLES, ModelInfo
from qpipe.model.mapped.rope import paired_order
from qpipe.model.mapped.spec import ModelSpec, Module
from qpipe.targets.gguf.architectures import ANY, Architecture, architecture_of, exact_length
from qpipe.targets.gguf.blueprint import Blueprint, Entry
from qpipe.targets.gguf.families import FAMILIES
from qpipe.targets.gguf.metadata import model_keys

_NAMES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "embedding_norm": "token_embd_norm",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "qkv": "attn_qkv",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_out": "attn_output",
    "attention_post_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "gate_up": "ffn_up",
    "down": "ffn_down",
    "mlp_post_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "expert_gate": "ffn_gate_exps",
    "expert_up": "ffn_up_exps",
    "expert_down": "ffn_down_exps",
}
_TWO_NORMS = {"attention_norm": "attn_norm_2", "mlp_norm": "attn_norm"}  # in an architecture that can share one
_PARTS = {"q": "query", "k": "key", "v": "value"}


def blueprint_of(info: ModelInfo) -> Blueprint:
    """By its mapping, or else by its family. It refuses what llama.cpp would compute otherwise."""
    if info.spec is None:
        return FAMILIES[info.config["model_type"]](info).blueprint()
    keys, tensors = model_keys(info.spec)
    return Blueprint(architecture_of(info.spec).name, keys, _mapped_entries(info.spec), tensors)


def exact_context(info: ModelInfo) -> int:
    """The tokens up to which every llama.cpp computes the model. Build 9222 runs no indexer."""
    if info.spec:
        return exact_length(info.spec)
    return min(info.config.get("index_topk") or info.max_positions, info.max_positions)


def _entries(name: str, modules: list[Module], rows: Array | None = None) -> list[Entry]:
    """The weight's and any bias's. There is one module, or one for each expert."""
    first = modules[0]
    experts = (len(modules),) if first.kind != first.role else ()
    shape = (*experts, first.shape[0] if rows is None else len(rows), *first.shape[1:])
    is_float32 = not first.is_matrix or first.role in FLOAT_ROLES
    weight = Entry(f"{name}.weight", tuple(own.weight for own in modules), shape, is_float32, rows)
    return [weight, *[Entry(f"{name}.bias", (f"{first.name}.bias",), shape[:1], True, rows)] * first.has_bias]


def _mapped_entries(spec: ModelSpec) -> list[Entry]:
    architecture, ends, found = architecture_of(spec), spec.ends, list[Entry]()
    for role in (role for role in ends if role not in ("head", "positions")):
        found += _entries(_NAMES[role], [ends[role]])
    if "positions" in ends:
        found += _entries(
            _NAMES["positions"], [ends["positions"]], np.arange(spec.max_positions) + spec.position_offset
        )
    if not spec.tied or architecture.head == "required":
        found += _entries(_NAMES["head"], [spec.head])
    return found + [entry for index in range(spec.num_layers) for entry in _block(spec, architecture, index)]


def _block(spec: ModelSpec, architecture: Architecture, index: int) -> list[Entry]:
    kinds: dict[str, list[Module]] = {}
    for module in spec.block(index).values():
        kinds.setdefault(module.kind, []).append(module)
    names = _NAMES | (_TWO_NORMS if architecture.traits["shared norm"] and "mlp_norm" in kinds else {})
    rows: dict[str, Array] = {}
    if "qkv" in kinds:
        rows = {role: spec.qkv_rows(part) for part, role in _PARTS.items()}
        if architecture.traits["fused"] is ANY:
            kinds |= dict.fromkeys(rows, kinds.pop("qkv"))
        else:
            rows = {"qkv": np.concatenate(list(rows.values()))}
    if architecture.pairs and not spec.rotary_pairs:  # whole rows move, so their scales go with them
        order = paired_order(spec.head_dim, spec.head_dim).argsort()
        for role in ("query", "key"):
            rows[role] = rows.get(role, np.arange(kinds[role][0].shape[0])).reshape(-1, spec.head_dim)[:, order].ravel()
    return [
        own
        for kind, modules in kinds.items()
        for own in _entries(f"blk.{index}.{names[kind]}", modules, rows.get(kind))
    ]
