"""GPTQ's tensors and settings."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.arch.spec import Module
from qpipe.checkpoint.tensors import Array
from qpipe.quantization.grid import Grid, Quantized
from qpipe.quantization.store import QuantizedModel
from qpipe.quantization.words import pack_words
from qpipe.support.files import Json, write_json
from qpipe.targets._transformers.outside import NEED_WEIGHTS
from qpipe.targets._transformers.writer import float_layers, write_folder


def pack(is_v2: bool, module: Module, weight: Quantized) -> dict[str, Array]:
    (codes, zeros), bits, (outputs, inputs) = weight.unsigned(), weight.grid.bits, weight.shape
    scales, top = weight.scales, np.uint8(2**bits - 1)
    if (
        not is_v2 and (mirrored := zeros == 0).any()
    ):  # zero - 1 is stored; scale * (q - 0) is also -scale * ((top - q) - top)
        groups = codes.reshape(outputs, scales.shape[1], -1)
        codes = np.where(mirrored[..., None], top - groups, groups).reshape(outputs, inputs)
        scales, zeros = np.where(mirrored, -scales, scales), np.where(mirrored, top, zeros)
    return {
        "qweight": pack_words(codes, bits).T,
        "qzeros": pack_words((zeros - np.uint8(not is_v2)).T, bits),
        "scales": scales.T,
        "g_idx": np.arange(inputs, dtype=np.int32) // (inputs // scales.shape[1]),
    }


def _skipping(model: QuantizedModel) -> Json:
    """Layers that stay float. transformers reads the first key, GPTQModel the second, and vLLM both."""
    spec, floats = model.spec, [own for own in float_layers(model) if own.role != "router"]
    if not floats:
        return {}
    kinds = {own.kind for own in floats}
    is_uniform = not any(own.kind in kinds for own in spec.matrices() if own.name in model.layers)
    names = [
        own.name.removeprefix(f"{spec.block_name(index)}.") if is_uniform else own.name
        for index in range(spec.num_layers)
        for own in spec.block(index).values()
        if own.name in model.layers
    ]
    skipped: Json = {f"-:{re.escape(own.name)}$": {} for own in floats}
    return {"modules_in_block_to_quantize": [list(dict.fromkeys(names))], "dynamic": skipped}


def write_build(model: QuantizedModel, folder: Path, is_v2: bool, saved: Callable[[Path], None]) -> None:
    grid = Grid(**next(iter(model.layers.values()))["grid"])
    is_v2 |= model.spec.transformers_type in NEED_WEIGHTS and not grid.symmetric  # as GPTQModel.load needs
    settings = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2" if is_v2 else "gptq",
        "bits": grid.bits,
        "group_size": grid.group_size,
        "sym": grid.symmetric,
        "desc_act": False,  # the solver keeps each group's inputs together
        "lm_head": False,
        **_skipping(model),
    }
    write_folder(model, folder, partial(pack, is_v2), settings, saved, [])
    write_json(folder / "quantize_config.json", settings)
