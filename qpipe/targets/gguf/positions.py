"""A GGUF file's settings for rotary positions against those that the source calls for."""

from pathlib import Path

import numpy as np

from qpipe.checkpoint.gguf.side_files import ROPE_TENSORS
from qpipe.checkpoint.tensors import map_tensor
from qpipe.errors import Refusal
from qpipe.model.info import ModelInfo
from qpipe.support.files import Json
from qpipe.targets.gguf import llama_cpp
from qpipe.targets.gguf.layout import blueprint_of
from qpipe.targets.positions import difference


def _rope_of(keys: Json, tensors: Json) -> Json:
    """What converters write alike, with llama.cpp's defaults."""
    kind, factor = keys.get("rope.scaling.type", "linear"), keys.get("rope.scaling.factor") or 1
    found = {"rope.freq_base": float(keys.get("rope.freq_base", 10000))}
    found |= {} if kind == "none" or factor == 1 else {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
    return found | {name: np.ravel(own).tolist() for name, own in tensors.items() if name in ROPE_TENSORS}


def file_difference(build: Path, info: ModelInfo) -> str:
    """Empty too if qpipe would write no such file for the model."""
    try:
        blueprint, headers = blueprint_of(info), list(map(llama_cpp.header_of, llama_cpp.files_of(build)))
    except (Refusal, KeyError):
        return ""
    keys, folder = headers[0].metadata, llama_cpp.first_file(build).parent
    if keys.get("general.architecture") != blueprint.architecture or "rope.freq_base" not in blueprint.keys:
        return ""
    stored = {name: own for header in headers for name, own in header.tensors.items() if name in ROPE_TENSORS}
    found = _rope_of(
        {key.removeprefix(f"{blueprint.architecture}."): own for key, own in keys.items()},
        {name: map_tensor(folder, own) for name, own in stored.items()},
    )
    return difference(_rope_of(blueprint.keys, blueprint.tensors), found)
