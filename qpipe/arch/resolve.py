"""config.json and the mappings -> a ModelSpec."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qpipe.arch.rope import is_positive, read_rope
from qpipe.arch.spec import LINEAR_ROLES, NORM_ROLES, ModelSpec
from qpipe.config.mapping import ConfigField, Mapping
from qpipe.errors import Findings, nearest, refusal
from qpipe.support.files import Json

MAX_LAYERS = 1024
_REQUIRED: dict[str, type] = {
    "hidden_size": int,
    "intermediate_size": int,
    "num_layers": int,
    "num_heads": int,
    "vocab_size": int,
    "max_positions": int,
    "norm_eps": float,
    "activation": str,
    "rope_theta": float,
}
_OPTIONAL: dict[str, type] = {
    "num_kv_heads": int,
    "head_dim": int,
    "attention_bias": bool,
    "mlp_bias": bool,
    "tied": bool,
    "sliding_window": int,
    "layer_types": list,
}
_EXPECTED = {int: "a positive whole number", float: "a positive number", bool: "true or false", str: "text"}
_FIX_CONFIG = "correct config.json, or fetch it again."


def choose_mapping(config: Json, chosen: Mapping | None, known: Sequence[Mapping], findings: Findings) -> Mapping:
    model_type = config.get("model_type")
    mapping = chosen or next((item for item in known if model_type in item.model_types), None)
    if mapping and model_type in mapping.model_types:
        return mapping
    types = ", ".join(sorted({name for item in known for name in item.model_types}))
    declare = f"write a mapping with `model_types: [{model_type}]` in arch/ of your --config-dir."
    if _in_transformers(str(model_type)):
        # Verify would compare the build with the wrong maths, and pass it.
        cause = f"model_type {model_type!r} is a family of its own, with no mapping (known types: {types})."
        raise refusal(cause, f"if its maths are those of a known family, {declare}")
    if mapping is None:
        cause = f"config.json has model_type {model_type!r}, which no mapping lists (known types: {types})."
        raise refusal(cause, f"if it is a known family under a new name, say so, as in arch=llama, or {declare}")
    findings.note(f"model_type {model_type!r} is read as {mapping.name}, and verified against that family's maths.")
    return mapping


def _in_transformers(model_type: str) -> bool:
    package = importlib.util.find_spec("transformers")
    folder = model_type.replace("-", "_").removesuffix("_text")
    if package is None or package.origin is None or not folder.isidentifier():
        return False
    return (Path(package.origin).parent / "models" / folder).is_dir()


def make_spec(config: Json, mapping: Mapping, findings: Findings) -> ModelSpec:
    _check_mapping(mapping)
    own = Findings()
    values = {name: _read(config, mapping, name, kind, own) for name, kind in (_REQUIRED | _OPTIONAL).items()}
    own.raise_problems()
    values["num_kv_heads"] = values["num_kv_heads"] or values["num_heads"]
    values["head_dim"] = values["head_dim"] or values["hidden_size"] // values["num_heads"]
    if values["num_layers"] > MAX_LAYERS:
        raise refusal(f"config.json has {values['num_layers']} layers; the limit is {MAX_LAYERS}.", _FIX_CONFIG)
    if values["num_heads"] % values["num_kv_heads"]:
        own.refuse(f"{values['num_heads']} heads cannot share {values['num_kv_heads']} KV heads.", _FIX_CONFIG)
    if values["head_dim"] % 2 or not values["head_dim"]:
        own.refuse(f"rotary positions need an even head size, not {values['head_dim']}.", _FIX_CONFIG)
    own.raise_problems()
    rope: Json = {}
    with findings.collect():  # the tensors can be checked without it
        rope = read_rope(config, values["rope_theta"], values["head_dim"], values["max_positions"], findings)
    windows = _windows(values["sliding_window"], values["layer_types"], values["num_layers"])
    for name in ("rope_theta", "sliding_window", "layer_types"):
        del values[name]
    values |= {name: bool(values[name]) for name, kind in _OPTIONAL.items() if kind is bool}
    return ModelSpec(
        mapping.name, mapping.transformers_type, mapping.names, mapping.feeds, rope=rope, windows=windows, **values
    )


def _check_mapping(mapping: Mapping) -> None:
    findings, roles = Findings(), (*NORM_ROLES, *LINEAR_ROLES)
    readers = [reader for listed in mapping.feeds.values() for reader in listed]
    for section, used, valid in (
        ("fields", mapping.fields, [*_REQUIRED, *_OPTIONAL]),
        ("names.modules", mapping.names.modules, roles),
        ("feeds", mapping.feeds, roles),
        ("feeds", readers, LINEAR_ROLES),
    ):
        for name in used:
            if name not in valid:
                cause = f"the mapping {mapping.name} has {name!r} under {section}, where it means nothing."
                findings.refuse(cause, f"did you mean {nearest(name, valid)}?")
    if missing := [role for role in roles if role not in mapping.names.modules]:
        findings.refuse(
            f"the mapping {mapping.name} names no module for {', '.join(missing)}.", "add to names.modules."
        )
    if not _in_transformers(mapping.transformers_type):
        cause = f"the mapping {mapping.name} has transformers_type {mapping.transformers_type!r}, unknown there."
        findings.refuse(cause, "name the model_type whose decoder layer computes this family's block.")
    findings.raise_problems()


def _read(config: Json, mapping: Mapping, name: str, kind: type, findings: Findings) -> Any:
    field = mapping.fields.get(name, ConfigField())
    value = config.get(field.key, field.default) if field.key else field.default
    if value is None and name == "rope_theta":
        value = field.default
    if value is None:
        if name in _REQUIRED:
            findings.refuse(f"config.json has no {field.key or name}.", _FIX_CONFIG)
        return None
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind or (kind in (int, float) and not is_positive(value)):
        cause = f"config.json has {field.key or name}={value!r}, which is not {_EXPECTED.get(kind, 'a list')}."
        findings.refuse(cause, _FIX_CONFIG)
    return value


def _windows(window: int | None, layer_types: list[Any] | None, count: int) -> tuple[int | None, ...]:
    if layer_types is None:
        return (window,) * count
    kinds = ("full_attention", "sliding_attention")
    if len(layer_types) != count or any(kind not in kinds for kind in layer_types):
        raise refusal(f"layer_types must list {' or '.join(kinds)} for each of the {count} layers.", _FIX_CONFIG)
    return tuple(window if kind == "sliding_attention" else None for kind in layer_types)
