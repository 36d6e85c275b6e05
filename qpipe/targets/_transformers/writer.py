"""A model folder with the source's names, whose quantized layers a format packs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from qpipe.checkpoint.source import PROCESSOR_FILES, copy_files, side_files_in
from qpipe.checkpoint.tensors import Array, to_bfloat16
from qpipe.checkpoint.tokenizer import has_remote_tokenizer, load_tokenizer
from qpipe.formats import Quantized
from qpipe.model.info import Linear
from qpipe.model.known import in_transformers
from qpipe.model.source import SourceModel
from qpipe.model.survey import with_changes
from qpipe.model.tensors import block_of
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json, read_json, write_json
from qpipe.targets._transformers.tensor_files import Group, write_shards
from qpipe.targets._transformers.vllm_config import with_implied_keys

Pack = Callable[[Linear, Quantized], dict[str, Array]]


def float_layers(model: QuantizedModel) -> list[Linear]:
    """The linear layers of the blocks that are not quantized."""
    return [own for own in model.info.linears if own.block is not None and own.name not in model.layers]


def both_names(linears: list[Linear]) -> list[str]:
    """transformers matches its class's names against a config's lists, and vLLM the checkpoint's."""
    return list(dict.fromkeys(name for own in linears for name in (own.name, own.alias) if name))


def mtp_prefixes(model: QuantizedModel) -> list[str]:
    """Of the multi-token-prediction layers, which stay float."""
    places = ((name, block_of(name)) for name in model.source.tensor_map.mtp)
    found = (
        name[: name.index(".", name.index("mtp"))] if "mtp" in name or not at else f"{at[0]}{at[1]}"
        for name, at in places
    )
    return list(dict.fromkeys(found))


def float_tensor(model: QuantizedModel, name: str, key: str) -> dict[str, Array]:
    """As the family's class holds it."""
    source, values = model.source, model.stored(name)
    if values is None and source.tensor_map.is_computed(name):
        values = to_bfloat16(source.merged(name)) if name in source.tensor_map.mtp else source.merged(name)
    values = source.mapped(source.tensor_map.used[name]) if values is None else values
    linear = model.info.by_weight.get(name)
    return {key: values.T if linear and linear.transposed else values}


def _packed(model: QuantizedModel, linear: Linear, pack: Pack) -> dict[str, Array]:
    return pack(linear, model.quantized(linear.name))


def write_folder(
    model: QuantizedModel, folder: Path, pack: Pack, settings: Json, saved: Callable[[Path], None], more: list[Group]
) -> None:
    """`settings` becomes the config's quantization_config."""
    groups, source = [], model.source
    for name in source.tensor_map.used:
        if (linear := model.info.by_weight.get(name)) and linear.name in model.layers:
            kind = (linear.label, linear.shape, model.format(linear.name))
            groups.append(Group(linear.name, partial(_packed, model, linear, pack), kind))
        else:
            prefix, _, key = name.rpartition(".")
            groups.append(Group(prefix, partial(float_tensor, model, name, key), name))
    write_shards(folder, [*groups, *more], saved)
    write_side_files(source, folder, {"quantization_config": settings} if settings else {})


def write_side_files(source: SourceModel, folder: Path, more_config: Json) -> None:
    copy_side_files(source.side_files, folder)
    if source.info.spec is None:
        copy_files(
            (own for own in source.hashes if own in PROCESSOR_FILES or own.endswith(".py")), source.side_files, folder
        )
    write_json(folder / "config.json", _config(source) | more_config)


def copy_side_files(side_files: Path, folder: Path) -> None:
    """Byte for byte, but for a tokenizer in remote code, which is saved as a standard one."""
    is_remote = has_remote_tokenizer(side_files)
    names = (name for name in side_files_in(side_files) if name == "generation_config.json" or not is_remote)
    copy_files(names, side_files, folder)
    if is_remote:
        load_tokenizer(side_files).save_pretrained(folder)


def _class_name(model_type: str) -> str:
    """Its import takes seconds."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]


def _as_native_class(source: SourceModel) -> Json:
    """A mapped model's config, whatever its type was called and whatever held it."""
    spec, own = source.spec, source.config.get("model_type")
    whole, kind = (
        read_json(source.side_files / "config.json"),
        str(own if in_transformers(own) else spec.transformers_type),
    )
    config = {key: value for key, value in whole.items() if key.endswith("_token_id")} | source.config
    named = config.get("architectures") if own == kind else None
    is_named = isinstance(named, list) and len(named) == 1 and str(named[0]).endswith(("ForCausalLM", "LMHeadModel"))
    config |= {"model_type": kind, "architectures": named if is_named else [_class_name(kind)]}
    return config | {"vocab_size": spec.vocab_size, "tie_word_embeddings": spec.tied}


def _config(source: SourceModel) -> Json:
    config = _as_native_class(source) if source.info.spec else with_changes(source.config, source.described.changes)
    keeps_code = source.info.spec is None and source.described.runs_own_code
    config = {key: value for key, value in config.items() if key != "auto_map" or keeps_code}
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]
    return with_implied_keys(config) | dict.fromkeys(keys, source.tensor_map.dtype)
