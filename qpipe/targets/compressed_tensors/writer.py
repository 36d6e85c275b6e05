"""compressed-tensors' tensors and settings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.arch.spec import Module
from qpipe.checkpoint.tensors import Array
from qpipe.quantization.grid import PER_ROW, Grid, Quantized, scale_of
from qpipe.quantization.store import QuantizedModel
from qpipe.quantization.words import pack_words
from qpipe.support.files import Json
from qpipe.targets._transformers.tensor_files import FP8_BYTES
from qpipe.targets._transformers.writer import float_layers, is_conv1d, write_folder


def _pack(model: QuantizedModel, module: Module, weight: Quantized) -> dict[str, Array]:
    whole = weight.codes.T if is_conv1d(model.spec, module) else weight.codes  # vLLM turns every `weight` of those
    if weight.grid.fp8:
        inputs = np.array([scale_of([model.peak(f"{module.name}.input")])], np.float32)
        return {"weight": whole.view(FP8_BYTES), "weight_scale": weight.scales[0], "input_scale": inputs}
    if model.quantizes_activations:
        return {"weight": whole.view(np.int8), "weight_scale": weight.scales}
    (codes, zeros), bits = weight.unsigned(), weight.grid.bits
    found = {"weight_packed": pack_words(codes, bits), "weight_scale": weight.scales}
    found |= {} if weight.grid.symmetric else {"weight_zero_point": pack_words(zeros.T, bits).T}
    return found | {"weight_shape": np.array(weight.shape, np.int64)}


def _scheme(grid: Grid, rounds_inputs: bool) -> Json:
    weights = {
        "num_bits": grid.bits,
        "type": "float" if grid.fp8 else "int",
        "symmetric": grid.symmetric,
        "dynamic": False,
    }
    if grid.fp8:
        weights["strategy"] = "tensor"
        return {"format": "float-quantized", "weights": weights, "input_activations": weights}
    weights |= (
        {"strategy": "channel"} if grid.group_size == PER_ROW else {"strategy": "group", "group_size": grid.group_size}
    )
    inputs = weights | {"strategy": "token", "dynamic": True} if rounds_inputs else None
    return {
        "format": "int-quantized" if rounds_inputs else "pack-quantized",
        "weights": weights,
        "input_activations": inputs,
    }


def write_build(model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
    by_grid: dict[Grid, list[str]] = {}
    for name, layer in model.layers.items():
        by_grid.setdefault(Grid(**layer["grid"]), []).append(name)
    schemes = {
        f"group_{number}": {
            "targets": names if len(by_grid) > 1 or model.spec.transposed else ["Linear"],
            **_scheme(grid, model.quantizes_activations),
        }
        for number, (grid, names) in enumerate(by_grid.items())
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": schemes["group_0"]["format"],
        "quantization_status": "compressed",
        "config_groups": schemes,
        "ignore": list(
            dict.fromkeys(["lm_head", model.spec.ends["head"].name, *(own.name for own in float_layers(model))])
        ),
        "kv_cache_scheme": None,
    }
    write_folder(model, folder, partial(_pack, model), settings, saved, [])
