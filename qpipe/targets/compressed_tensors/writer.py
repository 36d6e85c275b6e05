"""compressed-tensors' tensors and settings."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.checkpoint.tensors import Array, to_type
from qpipe.checkpoint.words import pack_words
from qpipe.formats import PER_ROW, Format, Fp4Format, IntegerFormat, Quantized
from qpipe.formats.fp8 import TILE
from qpipe.model.info import Linear
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets._transformers import static_scales
from qpipe.targets._transformers.tensor_files import FP8_BYTES
from qpipe.targets._transformers.writer import both_names, float_layers, mtp_prefixes, write_folder

_EXPERTS = r"re:.*\.experts\.\d+\..*"  # transformers finds the experts' scheme by such a pattern
_FP8: Json = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": "tensor"}
_A_ROW, _A_TOKEN = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
_FP8_SCHEMES: dict[str, tuple[Json, Json]] = {  # the weights' and the inputs'
    "tensor": ({}, {}),
    "token": (_A_ROW, _A_TOKEN),
    "group": (
        {"strategy": "block", "block_structure": [TILE, TILE]},
        {"strategy": "group", "group_size": TILE, "dynamic": True},
    ),
}


def _pack(model: QuantizedModel, linear: Linear, weight: Quantized) -> dict[str, Array]:
    whole, fmt = weight.codes.T if linear.transposed else weight.codes, weight.format  # vLLM turns such a `weight`
    scale = static_scales.input_scale(model, linear.name)
    inputs = None if scale is None else np.array([scale], np.float32)
    if isinstance(fmt, Fp4Format):
        if weight.zeros is None:
            return {"weight_packed": weight.codes, "weight_scale": weight.scales}
        found = {"weight_packed": weight.codes, "weight_scale": weight.scales.view(FP8_BYTES)}
        found["weight_global_scale"] = 1 / weight.zeros[0]
        return found | ({} if inputs is None else {"input_global_scale": 1 / inputs})
    if inputs is not None:
        return {"weight": whole.view(FP8_BYTES), "weight_scale": weight.scales[0], "input_scale": inputs}
    if not isinstance(fmt, IntegerFormat):
        scales = to_type(weight.scales[:: TILE if fmt.input_rounding == "group" else 1], "bfloat16")
        return {"weight": whole.view(FP8_BYTES), "weight_scale": scales}
    if model.quantizes_activations or fmt.rounds_inputs:
        return {"weight": whole.view(np.int8), "weight_scale": weight.scales}
    codes, zeros = fmt.unsigned(weight)
    found = {"weight_packed": pack_words(codes, fmt.bits), "weight_scale": weight.scales}
    found |= {} if fmt.symmetric else {"weight_zero_point": pack_words(zeros.T, fmt.bits).T}
    return found | {"weight_shape": np.array(weight.shape, np.int64)}


def _scheme(fmt: Format, has_int8_inputs: bool) -> Json:
    if isinstance(fmt, Fp4Format):
        strategy, scales = ("tensor_group", "float8_e4m3fn") if fmt.has_global_scale else ("group", "uint8")
        weights = _FP8 | {"num_bits": 4, "strategy": strategy, "group_size": fmt.group_size}
        weights["scale_dtype"] = f"torch.{scales}"
        form, inputs = f"{fmt}-pack", weights | {"dynamic": "local"} if fmt.rounds_inputs else None
    elif isinstance(fmt, IntegerFormat):
        weights = {"num_bits": fmt.bits, "type": "int", "symmetric": fmt.symmetric, "dynamic": False}
        weights |= _A_ROW if fmt.group_size == PER_ROW else {"strategy": "group", "group_size": fmt.group_size}
        form, inputs = ("int", weights | _A_TOKEN) if has_int8_inputs or fmt.rounds_inputs else ("pack", None)
    else:
        form, (weights, inputs) = "float", (_FP8 | own for own in _FP8_SCHEMES[str(fmt.input_rounding)])
    return {"format": f"{form}-quantized", "weights": weights, "input_activations": inputs}


def _targets(linears: list[Linear]) -> list[str]:
    named = [own for own in linears if not re.match(_EXPERTS.removeprefix("re:"), own.name)]
    return both_names(named) + [_EXPERTS] * (len(named) < len(linears))


def _float_patterns(model: QuantizedModel) -> list[str]:
    """vLLM's classes hold a vision part, and the float layers beside the blocks, under other names."""
    blocks = model.info.blocks[0].rstrip(".").rpartition(".")[0]
    parent = blocks.rpartition(".")[0] + "."
    beside = (own for own in model.info.other_layers if own.startswith(parent) and not own.startswith(f"{blocks}."))
    towers = dict.fromkeys(own.removeprefix("model.").partition(".")[0] for own in model.source.tensor_map.towers)
    return [
        *(rf"re:.*\.{re.escape(own.removeprefix(parent))}$" for own in beside),
        *(rf"re:(.*\.)?{re.escape(own)}\..*" for own in towers if own not in blocks.split(".")),
        *(rf"re:{re.escape(own)}\..*" for own in mtp_prefixes(model)),
    ]


def write_build(model: QuantizedModel, folder: Path, kv_cache: str | None, saved: Callable[[Path], None]) -> None:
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
    forms = {own["format"] for own in schemes.values()}
    settings = {
        "quant_method": "compressed-tensors",
        "format": forms.pop() if len(forms) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": schemes,
        "ignore": [*dict.fromkeys(floats), *_float_patterns(model)],
        "kv_cache_scheme": _FP8 if kv_cache else None,
    }
    write_folder(
        model, folder, partial(_pack, model), settings, saved, static_scales.kv_groups(model, kv_cache, "", (1,))
    )
