"""A model folder with the source's names, whose quantized layers a format packs."""

import shutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.arch.model import FloatModel
from qpipe.arch.recognise import in_transformers
from qpipe.arch.spec import ModelSpec, Module
from qpipe.arch.wiring import END_ROLES
from qpipe.checkpoint.source import SIDE_FILES
from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.tokenizer import has_remote_tokenizer, load_tokenizer
from qpipe.quantization.grid import Quantized
from qpipe.quantization.store import QuantizedModel
from qpipe.support.files import Json, read_json, write_json
from qpipe.targets._transformers.tensor_files import Group, write_shards

Pack = Callable[[Module, Quantized], dict[str, Array]]
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def dtype_of(source: FloatModel) -> str:
    """The type of most of the source's weights."""
    sizes = Counter[str]()
    for info in source.tensor_map.used.values():
        sizes[_DTYPES.get(info.dtype, "float16")] += info.size
    return sizes.most_common(1)[0][0]


def is_conv1d(spec: ModelSpec, module: Module) -> bool:
    """Whether the family's checkpoints hold the layer as [inputs, outputs]."""
    return spec.transposed and module.is_matrix and module.role not in END_ROLES


def float_layers(model: QuantizedModel) -> list[Module]:
    """The linear layers of the blocks that are not quantized."""
    return [own for own in model.spec.matrices() if own.role not in END_ROLES and own.name not in model.layers]


def _float(model: QuantizedModel, module: Module, name: str) -> Array:
    """As the family's class holds it."""
    source, changed = model.source, model.stored(name)
    if changed is not None:
        gets_one = model.spec.norm_adds_one and name == module.weight and not module.is_matrix
        values = changed.astype(np.float32) - 1 if gets_one else changed
    elif name in source.tensor_map.updates:
        values = source.merged(name)
    else:
        values = source.view(source.tensor_map.used[name])
    return values.T if name == module.weight and is_conv1d(model.spec, module) else values


def _tensors(model: QuantizedModel, module: Module, pack: Pack) -> dict[str, Array]:
    weight = model.tensor(module.weight) if module.name in model.layers else None
    found = pack(module, weight) if isinstance(weight, Quantized) else {"weight": _float(model, module, module.weight)}
    return found | ({"bias": _float(model, module, module.bias)} if module.has_bias else {})


def write_folder(
    model: QuantizedModel, folder: Path, pack: Pack, settings: Json, saved: Callable[[Path], None], more: list[Group]
) -> None:
    """`settings` becomes the config's quantization_config."""
    groups = []
    for module in model.spec.modules():
        layer, bias = (
            model.layers.get(module.name),
            _float(model, module, module.bias).dtype if module.has_bias else None,
        )
        kind = (module.kind, module.shape, *layer["grid"].values(), bias) if layer else None
        groups.append(Group(module.name, partial(_tensors, model, module, pack), kind))
    write_shards(folder, [*groups, *more], saved)
    copy_side_files(model.source.side_files, folder)
    write_json(folder / "config.json", _config(model.source) | ({"quantization_config": settings} if settings else {}))


def copy_side_files(side_files: Path, folder: Path) -> None:
    """Byte for byte, but for a tokenizer in remote code, which is saved as a standard one."""
    is_remote = has_remote_tokenizer(side_files)
    for name in ("generation_config.json",) if is_remote else SIDE_FILES:
        if (side_files / name).exists():
            shutil.copyfile(side_files / name, folder / name)
    if is_remote:
        load_tokenizer(side_files).save_pretrained(folder)


def _class_name(model_type: str) -> str:
    """Its import takes seconds."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]


def _config(source: FloatModel) -> Json:
    """The language model's, as transformers' own class. An adapter can have changed its vocabulary and untied it."""
    spec, own = source.spec, source.config.get("model_type")
    whole = read_json(source.side_files / "config.json")
    kind = str(own if in_transformers(own) else spec.transformers_type)
    config = {key: value for key, value in whole.items() if key.endswith("_token_id")} | source.config
    config = {key: value for key, value in config.items() if key != "auto_map"}
    named = config.get("architectures") if own == kind else None
    is_named = isinstance(named, list) and len(named) == 1 and str(named[0]).endswith(("ForCausalLM", "LMHeadModel"))
    config |= {"model_type": kind, "architectures": named if is_named else [_class_name(kind)]}
    config |= {"vocab_size": spec.vocab_size, "tie_word_embeddings": spec.tied}
    return config | dict.fromkeys(
        [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"], dtype_of(source)
    )
