"""The unified checkpoint, as NVIDIA's ModelOpt defines it: written, and read back."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.arch.spec import ModelSpec, Module
from qpipe.checkpoint.tensors import Array
from qpipe.quantization.grid import Quantized
from qpipe.quantization.store import QuantizedModel
from qpipe.runtime.stored import mapped
from qpipe.support.files import Json, write_json
from qpipe.targets._transformers.tensor_files import FP8_BYTES, Group
from qpipe.targets._transformers.writer import dtype_of, float_layers, is_conv1d, write_folder
from qpipe.targets.tensorrt_llm import scales

_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}
_FUSED = ("query", "key", "value", "gate", "expert_gate", "expert_up")  # the runtime reads no factors for these
_ONES = {"bfloat16": np.uint16(0x3F80), "float16": np.float16(1), "float32": np.float32(1)}


def _kv_owner(spec: ModelSpec, index: int, part: str) -> str:
    """Beside a fused projection too, the names are those of separate ones."""
    return f"{spec.block(index)['attention_out'].name.rpartition('.')[0]}.{part}_proj"


def _pack(model: QuantizedModel, module: Module, weight: Quantized) -> dict[str, Array]:
    if weight.grid.fp8:
        codes = weight.codes.T if is_conv1d(model.spec, module) else weight.codes  # vLLM turns those as it loads
        inputs = np.array(scales.input_scale(model, module), np.float32)
        return {"weight": codes.view(FP8_BYTES), "weight_scale": weight.scales[0].reshape(()), "input_scale": inputs}
    found = {"weight": scales.pair_rows(weight.unsigned()[0]), "weight_scale": weight.scales.astype(np.float32)}
    if module.kind in _FUSED or (module.kind == "up" and model.spec.names.modules.get("gate")):
        return found
    return found | {"pre_quant_scale": np.full(module.shape[1], _ONES[dtype_of(model.source)])}  # ours are folded


def _kv_tensors(model: QuantizedModel, index: int, part: str, kv_cache: str) -> dict[str, Array]:
    return {f"{part}_scale": np.array(scales.kv_scale(model, index, part, kv_cache), np.float32)}


def write_build(model: QuantizedModel, folder: Path, options: Json, saved: Callable[[Path], None]) -> None:
    spec, kv_cache = model.spec, options["kv_cache"]
    floats = [*(own for own in spec.ends.values() if own.is_matrix), *float_layers(model)]
    own = scales.quantization(model, kv_cache, sorted(module.name for module in floats))
    settings = {"quant_method": "modelopt", "quant_algo": own["quant_algo"], "ignore": own["exclude_modules"]}
    if "group_size" in own:
        settings["group_size"] = own["group_size"]
    else:
        settings["config_groups"] = {"group_0": {"input_activations": _FP8, "weights": _FP8, "targets": ["Linear"]}}
    if kv_cache:
        settings["kv_cache_scheme"] = _FP8 | {"type": "float" if kv_cache == "fp8" else "int"}
    more = [
        Group(_kv_owner(spec, index, part), partial(_kv_tensors, model, index, part, kv_cache), ("KV scale", part))
        for index in range(spec.num_layers)
        for part in ("kv" if kv_cache else "")
    ]
    write_folder(model, folder, partial(_pack, model), settings | {"producer": scales.PRODUCER}, saved, more)
    write_json(folder / "hf_quant_config.json", {"producer": scales.PRODUCER, "quantization": own})


class Files:
    """Follows `verification.Written`."""

    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        self._spec, self._modules = spec, {name: own for own in spec.modules() for name in own.tensors}
        self._tensors = {key: own for path in folder.glob("*.safetensors") for key, own in mapped(path).items()}

    def floats(self, name: str, rows: Array | slice = slice(None)) -> Array:
        module, stored = self._modules[name], self._tensors[name]
        if name != module.weight:
            return stored[rows].float().numpy()
        stored = stored.T if is_conv1d(self._spec, module) else stored
        own, factors = (self._tensors.get(f"{module.name}.{key}") for key in ("weight_scale", "pre_quant_scale"))
        values = stored[rows].float() if own is None else scales.widened(stored, own, factors)[rows]
        return (values + (self._spec.norm_adds_one and not module.is_matrix)).contiguous().numpy()

    def input_scale(self, module: Module) -> float | None:
        found = self._tensors.get(f"{module.name}.input_scale")
        return None if found is None else float(found)

    def kv_scale(self, index: int, part: str) -> float:
        return float(self._tensors[f"{_kv_owner(self._spec, index, part)}.{part}_scale"])
