"""The unified checkpoint, as NVIDIA's ModelOpt defines it: written, and read back."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.checkpoint.packed_layers import StoredLayer, reader_of
from qpipe.checkpoint.tensors import Array
from qpipe.formats import Fp4Format, IntegerFormat, Quantized
from qpipe.formats.fp8 import TILE
from qpipe.model.info import Linear
from qpipe.model.mapped.wiring import END_ROLES
from qpipe.runtime.stored import mapped
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json, read_json, write_json
from qpipe.targets._transformers import static_scales
from qpipe.targets._transformers.tensor_files import FP8_BYTES
from qpipe.targets._transformers.writer import float_layers, mtp_prefixes, write_folder
from qpipe.targets.tensorrt_llm import scales

_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}
_FP4 = _FP8 | {"num_bits": 4, "group_size": 16}
_GROUPS: dict[str, Json] = {
    "FP8": {"input_activations": _FP8, "weights": _FP8},
    "NVFP4": {"input_activations": _FP4, "weights": _FP4},
    "W4A16_NVFP4": {"weights": _FP4},
}
_KV_PLACE = ".{}_proj"  # beside a fused projection too, the names are those of separate ones
_FUSED = ("query", "key", "value", "gate", "expert_gate", "expert_up")  # the runtime reads no factors for these
_PARTS = ("weight", "weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale")
_ONES = {"bfloat16": np.uint16(0x3F80), "float16": np.float16(1), "float32": np.float32(1)}


def _pack_floats(model: QuantizedModel, linear: Linear, weight: Quantized) -> dict[str, Array]:
    fmt, scale = weight.format, static_scales.input_scale(model, linear.name)
    inputs = {} if scale is None else {"input_scale": np.array(scale, np.float32)}
    if isinstance(fmt, Fp4Format):
        if weight.zeros is None:
            return {"weight": weight.codes, "weight_scale": weight.scales}
        own = {"weight_scale": weight.scales.view(FP8_BYTES), "weight_scale_2": weight.zeros[0].reshape(())}
        return {"weight": weight.codes, **own, **inputs}
    codes = weight.codes.T if linear.transposed else weight.codes  # vLLM turns those as it loads
    by_rounding = {
        "tensor": weight.scales[0, :1].reshape(()),
        "token": weight.scales[:, 0],
        "group": weight.scales[::TILE, None, :, None],
    }
    return {"weight": codes.view(FP8_BYTES), "weight_scale": by_rounding[str(fmt.input_rounding)], **inputs}


def _pack(model: QuantizedModel, linear: Linear, weight: Quantized) -> dict[str, Array]:
    if not isinstance(fmt := weight.format, IntegerFormat):
        return _pack_floats(model, linear, weight)
    found = {"weight": scales.pair_rows(fmt.unsigned(weight)[0]), "weight_scale": weight.scales.astype(np.float32)}
    if linear.role in _FUSED or (linear.role == "up" and model.spec.names.modules.get("gate")):
        return found
    return found | {
        "pre_quant_scale": np.full(linear.shape[1], _ONES[model.source.tensor_map.dtype])
    }  # ours are folded


def write_build(model: QuantizedModel, folder: Path, options: Json, saved: Callable[[Path], None]) -> None:
    spec, kv_cache = model.spec, options["kv_cache"]
    floats = [*(own.name for own in spec.ends.values() if own.is_matrix), *(own.name for own in float_layers(model))]
    own = scales.quantization(model, kv_cache, sorted([*floats, *(f"{own}*" for own in mtp_prefixes(model))]))
    settings = {"quant_method": "modelopt", "quant_algo": own["quant_algo"], "ignore": own["exclude_modules"]}
    if "group_size" in own:
        settings["group_size"] = own["group_size"]
    if own["quant_algo"] in _GROUPS:
        settings["config_groups"] = {"group_0": _GROUPS[own["quant_algo"]] | {"targets": ["Linear"]}}
    if kv_cache:
        settings["kv_cache_scheme"] = _FP8 | {"type": "float" if kv_cache == "fp8" else "int"}
    more = static_scales.kv_groups(model, kv_cache, _KV_PLACE, ())
    write_folder(model, folder, partial(_pack, model), settings | {"producer": scales.PRODUCER}, saved, more)
    write_json(folder / "hf_quant_config.json", {"producer": scales.PRODUCER, "quantization": own})


class Files:
    """Follows `verification.Written`."""

    def __init__(self, model: QuantizedModel, folder: Path) -> None:
        self._model, self._modules = model, {name: own for own in model.spec.modules() for name in own.tensors}
        self._tensors = {key: own for path in folder.glob("*.safetensors") for key, own in mapped(path).items()}
        self._settings = read_json(folder / "config.json")["quantization_config"]

    def floats(self, name: str, rows: Array | slice = slice(None)) -> Array:
        module, stored = self._modules[name], self._tensors[name]
        is_turned = self._model.spec.transposed and module.is_matrix and module.role not in END_ROLES
        if name != module.weight or f"{module.name}.weight_scale" not in self._tensors:
            return (stored.T if is_turned and name == module.weight else stored)[rows].float().contiguous().numpy()
        own = {key: self._tensors[full] for key in _PARTS if (full := f"{module.name}.{key}") in self._tensors}
        layer = StoredLayer(module.name, own, module.shape[0], module.shape[1], is_turned)
        values = reader_of(self._settings)(layer, self._settings).rows(np.arange(module.shape[0])[rows])
        return values * own["pre_quant_scale"].float().numpy() if "pre_quant_scale" in own else values

    def input_scale(self, layer: str) -> float | None:
        found = self._tensors.get(f"{layer}.input_scale")
        return None if found is None else float(found)

    def kv_scale(self, index: int, part: str) -> float:
        owner = static_scales.attention_of(self._model, index) + _KV_PLACE.format(part)
        return float(self._tensors[f"{owner}.{part}_scale"])
