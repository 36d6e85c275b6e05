"""A recipe of GGUF's block types -> a format for every matrix."""

import re
from functools import cache

from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings, nearest, refusal
from qpipe.formats import Format, block_format
from qpipe.formats.gguf.types import BLOCK_TYPES, fitting
from qpipe.model.info import Linear, ModelInfo
from qpipe.model.mapped.formulas import evaluate, keys_of

ROLES = ("embedding", "head", "query", "key", "value", "attention_out", "gate", "up", "down")
_KEYS = ("i", "layers", "favoured", "sharing", "experts")
_FUSED = {"qkv": "value", "gate_up": "up"}
_LABELS = {  # of the layers of a model that has no mapping. Others, such as a recurrence's, get the recipe's own type
    "value": r"v_proj|kv_b_proj|in_proj_qkvz?",
    "key": "k_proj",
    "query": "q_proj",
    "attention_out": r"o_proj|self_attn\.out_proj",
    "down": "down_proj|w2|output_linear",
    "gate": "gate_proj|w1",
    "up": "up_proj|w3|input_linear",
}
_FOLLOWED = {"embedding": "head", "query": "value", "key": "value", "gate": "up"}


def _role(linear: Linear) -> str:
    if linear.role != "linear":
        return _FUSED.get(linear.role, linear.role.removeprefix("expert_"))
    return _role_by_label(linear.label)


@cache
def _role_by_label(label: str) -> str:
    return next((role for role, pattern in _LABELS.items() if re.search(f"({pattern})$", label)), "")


def _known(key: str, name: object) -> str:
    if not isinstance(name, str) or name.lower() not in BLOCK_TYPES:
        cause = f"{key} gives {name!r}, which is not one of: {', '.join(BLOCK_TYPES)}."
        raise refusal(cause, f"did you mean {nearest(str(name), BLOCK_TYPES)}? quant.ignored keeps a layer float.")
    return name.lower()


def check_mix(quant: QuantSettings, findings: Findings) -> None:
    with findings.collect():
        if (bits := BLOCK_TYPES[_known("quant.block", quant.block)].bits) != quant.bits:
            cause = f"quant.block={quant.block} has {bits} bits, and quant.bits is {quant.bits}."
            findings.refuse(cause, f"choose another recipe, or set quant.bits={bits}.")
    for role, formula in quant.mix.items():
        if role not in ROLES:
            findings.refuse(f"quant.mix.{role} is not a role.", f"use one of: {', '.join(ROLES)}.")
        with findings.collect():
            if unknown := sorted(set(keys_of(formula)) - set(_KEYS)):
                findings.refuse(f"quant.mix.{role} reads {unknown[0]}.", f"a formula can read: {', '.join(_KEYS)}.")


def mixed_formats(
    info: ModelInfo, quant: QuantSettings, linears: list[Linear], runs: dict[str, int], findings: Findings
) -> dict[str, Format]:
    """`runs` are a `Layout`'s: no block can be longer."""
    count, formats, fallen = len(info.blocks), dict[str, Format](), dict[tuple[str, str], int]()
    roles = {own.name: "head" if own is info.head else _role(own) for own in info.linears}
    heads = info.config.get("num_attention_heads") or 1
    sharing = (
        info.spec.num_heads // info.spec.num_kv_heads
        if info.spec
        else heads // (info.config.get("num_key_value_heads") or heads)
    )
    for role, followed in _FOLLOWED.items():
        if isinstance(quant.mix.get(role), str) and role not in roles.values() and not keys_of(quant.mix[role]):
            findings.note(
                f"quant.mix.{role} does not apply: this model has no such tensor apart from quant.mix.{followed}'s."
            )
    for linear in linears:
        role = roles[linear.name]
        index = linear.block or 0
        favoured = index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2
        keys = (index, count, favoured, sharing, info.num_experts)
        try:
            chosen = evaluate(quant.mix.get(role), dict(zip(_KEYS, keys, strict=True)))
        except (TypeError, ValueError, ArithmeticError):
            raise refusal(f"quant.mix.{role} cannot be computed for {linear.name}.", "correct the formula.") from None
        name = _known(f"quant.mix.{role}" if chosen else "quant.block", chosen or quant.block)
        if kind := fitting(name, runs.get(linear.name, linear.shape[1])):
            formats[linear.name] = block_format(kind.name)
        if (stored := kind.name if kind else "float") != name:
            fallen[name, stored] = fallen.get((name, stored), 0) + 1
    if fallen and not quant.has_budget:
        listed = ", ".join(f"{number} from {name} to {stored}" for (name, stored), number in fallen.items())
        findings.note(f"matrices whose rows do not fill whole blocks fall back: {listed}.")
    return formats
