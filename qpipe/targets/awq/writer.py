"""AWQ's tensors and settings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.arch.spec import Module
from qpipe.checkpoint.tensors import Array
from qpipe.quantization.grid import Quantized
from qpipe.quantization.store import QuantizedModel
from qpipe.quantization.words import AWQ_ORDER, pack_words
from qpipe.targets._transformers.tensor_files import Group
from qpipe.targets._transformers.writer import float_layers, write_folder


def pack(module: Module, weight: Quantized) -> dict[str, Array]:
    codes, zeros = (own.reshape(-1, 8, own.shape[1])[:, AWQ_ORDER].reshape(own.shape).T for own in weight.unsigned())
    return {"qweight": pack_words(codes, 4), "qzeros": pack_words(zeros, 4), "scales": weight.scales.T}


def _ones(width: int) -> dict[str, Array]:
    return {"scales": np.ones(width, np.float16)}


def _activation_scales(model: QuantizedModel) -> list[Group]:
    """For some families, loaders divide the MLP's activation by stored scales. Ours are folded, so they are ones."""
    if model.spec.names.modules.get("gate"):  # none of those, and the import takes seconds
        return []
    from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

    names = AWQ_SCALES_MAPPINGS.get(model.spec.transformers_type, {})
    return [
        Group(f"{owner}.{names['act']}", partial(_ones, module.shape[0]))
        for module in model.spec.matrices()
        for owner, _, last in [module.name.rpartition(".")]
        if last == names.get("layer_before_act")
    ]


def write_build(model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
    settings = {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": next(iter(model.layers.values()))["grid"]["group_size"],
        "zero_point": True,
        "modules_to_not_convert": [module.name for module in float_layers(model)] or None,
    }
    write_folder(model, folder, pack, settings, saved, _activation_scales(model))
