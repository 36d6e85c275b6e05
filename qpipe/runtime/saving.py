"""`save_pretrained` of a loaded model, in the format that it came in."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from qpipe.checkpoint.quantized import SETTINGS_FILES, gptq_version, method_of, without_settings
from qpipe.checkpoint.source import INDEX_FILE
from qpipe.errors import refusal
from qpipe.runtime.stored import StoredModel, write_safetensors
from qpipe.support import units
from qpipe.support.files import Json, read_json, write_json, write_text

_MODELOPT_FILE = "hf_quant_config.json"
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
_OF_THE_OLD_FILES = ("model_file_base_name", "model_name_or_path")
_AUTOAWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


@dataclass(frozen=True)
class _Files:
    """The JSON files that say what the tensors are."""

    config: Json
    loaded: Json  # the model's config as it was loaded, which tells what has been changed
    others: dict[str, Json]


def make_savable(model: Any, stored: StoredModel, settings: Json) -> None:
    stated, others = _stated(settings), {}
    if stated["quant_method"] == "gptq":
        others[SETTINGS_FILES[0]] = stated
    elif stated["quant_method"] == "modelopt" and (path := stored.find(_MODELOPT_FILE)):
        others[_MODELOPT_FILE] = read_json(path)
    config = without_settings(stored.config) | {"quantization_config": stated}
    model.stored_files = _Files(config, _config_of(model), others)
    model.save_pretrained = MethodType(save_pretrained, model)


def _stated(settings: Json) -> Json:
    """As transformers reads them: AutoGPTQ's and AutoAWQ's own files leave out or rename some."""
    found = {_AUTOAWQ_NAMES.get(key, key): own for key, own in settings.items() if key not in _OF_THE_OLD_FILES}
    found["quant_method"] = settings.get("quant_method") or method_of(settings)
    if method_of(settings) == "gptq" and "format" in found:
        found["format"] = gptq_version(settings)
    return json.loads(json.dumps(found, default=lambda own: str(own).removeprefix("torch.")))


def _config_of(model: Any) -> Json:
    return json.loads(model.config.to_json_string(use_diff=False))


def _changed(stored: Json, before: Json, now: Json) -> Json:
    found = dict(stored)
    for key, value in now.items():
        if value != before.get(key):
            is_nested = all(isinstance(own.get(key), dict) for own in (stored, before, now))
            found[key] = _changed(stored[key], before[key], value) if is_nested else value
    return found


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str | None = "50GB",
    safe_serialization: bool = True,
) -> None:
    """Writes the weights, the config and the settings for generation. The arguments are transformers'."""
    folder, limit = Path(save_directory), units.parse_size(str(max_shard_size or "50GB"))
    if folder.exists() and not folder.is_dir():
        raise refusal(f"{folder} is not a folder.", "give a folder, or a name that is free.")
    if not limit:
        raise refusal(f"max_shard_size={max_shard_size!r} is not a size.", 'write it as in "5GB".')
    if push_to_hub:
        raise refusal("save_pretrained does not upload a packed model.", "save it, and upload the folder.")
    if not safe_serialization:
        raise refusal("a packed model is saved as safetensors only.", "leave safe_serialization out.")
    if method_of(model.quantize_config) == "mlx":
        raise refusal("an MLX checkpoint's embedding was widened as it loaded.", "copy the checkpoint's folder.")
    if not is_main_process:
        return
    files: _Files = model.stored_files
    written = _write_weights(folder, model.stored_state.views(model) if state_dict is None else state_dict, limit)
    write_json(folder / "config.json", _changed(files.config, files.loaded, _config_of(model)))
    if model.can_generate():
        write_text(folder / "generation_config.json", model.generation_config.to_json_string())
    for name, content in files.others.items():
        write_json(folder / name, content)
    if model.is_remote_code():
        for own in (model, model.config):
            if own.is_remote_code():
                custom_object_save(own, folder)
    for path in folder.iterdir():  # those of an earlier checkpoint would be read in place of this one's
        is_read = _WEIGHTS.fullmatch(path.name) or path.name in (INDEX_FILE, _MODELOPT_FILE, *SETTINGS_FILES)
        if is_read and path.name not in (*written, *files.others):
            path.unlink()


def _write_weights(folder: Path, tensors: dict[str, Tensor], limit: int) -> list[str]:
    shards = split_torch_state_dict_into_shards(tensors, max_shard_size=limit)
    for file, names in shards.filename_to_tensors.items():
        write_safetensors(folder / file, {name: tensors[name] for name in names})
    if shards.is_sharded:
        write_json(folder / INDEX_FILE, {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename})
    return [*shards.filename_to_tensors, *([INDEX_FILE] if shards.is_sharded else [])]
