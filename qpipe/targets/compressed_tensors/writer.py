"""compressed-tensors' tensors and settings."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.words import pack_words
from qpipe.formats import PER_ROW, Format, IntegerFormat, Quantized, scale_of
from qpipe.model.info import Linear
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets._transformers.tensor_files import FP8_BYTES
from qpipe.targets._transformers.writer import both_names, float_layers, mtp_prefixes, write_folder

_EXPERTS = r"re:.*\.experts\.\d+\..*"  # transformers finds the experts' scheme by such a pattern


def _pack(model: QuantizedModel, linear: Linear, weight: Quantized) -> dict[str, Array]:
    whole, fmt = weight.codes.T if linear.transposed else weight.codes, weight.format  # vLLM turns such a `weight`
    if not isinstance(fmt, IntegerFormat):
        inputs = np.array([scale_of([model.amax(f"{linear.name}.input")])], np.float32)
        return {"weight": whole.view(FP8_BYTES), "weight_scale": weight.scales[0], "input_scale": inputs}
    if model.quantizes_activations:
        return {"weight": whole.view(np.int8), "weight_scale": weight.scales}
    codes, zeros = fmt.unsigned(weight)
    found = {"weight_packed": pack_words(codes, fmt.bits), "weight_scale": weight.scales}
    found |= {} if fmt.symmetric else {"weight_zero_point": pack_words(zeros.T, fmt.bits).T}
    return found | {"weight_shape": np.array(weight.shape, np.int64)}


def _scheme(fmt: Format, rounds_inputs: bool) -> Json:
    if not isinstance(fmt, IntegerFormat):
        floats = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": "tensor"}
        return {"format": "float-quantized", "weights": floats, "input_activations": floats}
    weights = {"num_bits": fmt.bits, "type": "int", "symmetric": fmt.symmetric, "dynamic": False}
    weights |= (
        {"strategy": "channel"} if fmt.group_size == PER_ROW else {"strategy": "group", "group_size": fmt.group_size}
    )
    inputs = weights | {"strategy": "token", "dynamic": True} if rounds_inputs else None
    return {
        "format": "int-quantized" if rounds_inputs else "pack-quantized",
        "weights": weights,
        "input_activations": inputs,
    }


def _targets(linears: list[Linear]) -> list[str]:
    named = [own for own in linears if not re.match(_EXPERTS.removeprefix("re:"), own.name)]
    return both_names(named) + [_EXPERTS] * (len(named) < len(linears))


def write_build(model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
    info, by_format = model.info, dict[Format, list[Linear]]()
    for own in (own for own in info.linears if own.name in model.layers):
        by_format.setdefault(model.format(own.name), []).append(own)
    by_name = len(by_format) > 1 or any(own.transposed for own in info.linears)
    schemes = {
        f"group_{number}": {
            "targets": _targets(own) if by_name else ["Linear"],
            **_scheme(fmt, model.quantizes_activations),
        }
        for number, (fmt, own) in enumerate(by_format.items())
    }
    floats = [
        "lm_head",
        info.head_name,
        *both_names([] if info.tied else [info.head]),
        *both_names(float_layers(model)),
        *info.other_layers,
    ]
    settings = {
        "quant_method": "compressed-tensors",
        "format": schemes["group_0"]["format"],
        "quantization_status": "compressed",
        "config_groups": schemes,
        "ignore": [*dict.fromkeys(floats), *(f"re:{re.escape(own)}\\..*" for own in mtp_prefixes(model))],
        "kv_cache_scheme": None,
    }
    write_folder(model, folder, partial(_pack, model), settings, saved, [])
