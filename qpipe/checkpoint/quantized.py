"""A quantized checkpoint's headers -> the float tensors that they stand for. `widening` computes their values."""

import math
import re
from dataclasses import replace

from qpipe.checkpoint import mlx
from qpipe.checkpoint.source import Source
from qpipe.checkpoint.tensors import Encoding, TensorInfo
from qpipe.errors import refusal, some_of
from qpipe.support.files import Json, read_json

METHODS = ("fp8", "mxfp4", "compressed-tensors", "gptq", "awq", "mlx")
SETTINGS_FILES = ("quantize_config.json", "quant_config.json")  # AutoGPTQ's and AutoAWQ's
_BYTES = ("F8_E4M3", "F8_E5M2", "I8", "U8")
_SIGNS = ("qweight", "qzeros", "SCB", "weight_scale", "weight_scale_inv", "weight_packed", "absmax", "_blocks")
_OF_ACTIVATIONS = re.compile(r".*[._](activation_scale|input_(global_)?scale|input_zero_point)|.*\.[qkv]_scale")
_WORD_PARTS = {
    "qweight": ("qweight", "qzeros", "scales", "g_idx"),
    "weight_packed": ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"),
}
_USE_FLOATS = "use the model's float release."


def merged_settings(config: Json, own_file: Json) -> Json:
    """config.json's, with what AutoGPTQ's or AutoAWQ's own file says on top."""
    if found := mlx.settings_in(config):
        return found
    inner = config.get("text_config")
    stated = config.get("quantization_config") or (isinstance(inner, dict) and inner.get("quantization_config")) or {}
    if not isinstance(stated, dict):
        raise refusal("config.json's quantization_config is not an object.", "correct the file.")
    found = {**stated, **own_file}
    return {"quant_method": "awq", **found} if "w_bit" in found else found


def without_settings(config: Json) -> Json:
    """The config of the float model."""
    inner = {"text_config": without_settings(own)} if isinstance(own := config.get("text_config"), dict) else {}
    keys = ("quantization_config", *(["quantization"] if mlx.settings_in(config) else []))
    return {key: value for key, value in config.items() if key not in keys} | inner


def read_settings(source: Source, config: Json) -> Json:
    """Empty for a float checkpoint."""
    for name in (name for name in SETTINGS_FILES if name in source.files):
        source.fetch(name)
        return merged_settings(config, read_json(source.folder / name))
    return merged_settings(config, {})


def method_of(settings: Json) -> str:
    method = str(settings.get("quant_method") or "gptq").lower()
    return "gptq" if method == "auto-round" and settings.get("packing_format") == "auto_round:auto_gptq" else method


def check_form(settings: Json, forms: dict[str, tuple[str, ...]]) -> str:
    """The method, if the checkpoint has it in one of the forms that are listed for it."""
    method = method_of(settings)
    if method not in forms:
        raise refusal(f"the checkpoint's quant_method is {method}.", f"qpipe reads {', '.join(forms)}.")
    form = {
        "gptq": "marlin" if settings.get("is_marlin_format") else gptq_version(settings),
        "awq": str(settings.get("version") or settings.get("format") or "gemm").lower(),
        "compressed-tensors": "transformed" if settings.get("transform_config") else settings.get("format"),
        "modelopt": str(settings.get("quant_algo")).upper(),
        "mlx": settings.get("mode", "affine"),
    }.get(method, "")
    if form not in forms[method]:
        raise refusal(f"the checkpoint is {method} in the form {form}.", f"use one in: {', '.join(forms[method])}.")
    return method


def gptq_version(settings: Json) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


PACKED_FORMS = {
    "gptq": ("gptq", "gptq_v2"),
    "awq": ("gemm",),
    "compressed-tensors": (
        *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
        *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
    ),
    "mlx": ("affine",),
}
_SOURCE_FORMS = {"fp8": ("",), "mxfp4": ("",), **PACKED_FORMS}


def float_tensors(settings: Json, stored: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Each quantized weight becomes one tensor under its float name. Scales for activations are left out."""
    left, found = dict(stored), dict[str, TensorInfo]()
    if settings:
        if method_of(settings) not in METHODS:
            cause = f"the checkpoint is already quantized by {method_of(settings)}; qpipe reads {', '.join(METHODS)}."
            raise refusal(cause, _USE_FLOATS)
        method = check_form(settings, _SOURCE_FORMS)
        for name in (name for name in stored if name in left):
            try:
                found |= _decoded(name, left, settings, method)
            except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, StopIteration):
                cause = f"{name} and its scales do not fit the checkpoint's quantization_config ({method})."
                raise refusal(cause, "fetch the checkpoint again, with its own config.json.") from None
        left = {name: info for name, info in left.items() if not _OF_ACTIVATIONS.fullmatch(name)}
        _take_divisors(left, found)
    if signs := [name for name, info in left.items() if name.endswith(_SIGNS) or info.dtype[:2] == "F8"]:
        lack = "its quantization_config does not say how" if settings else "config.json has no quantization_config"
        raise refusal(f"the checkpoint is already quantized ({some_of(signs, 2)}), and {lack}.", _USE_FLOATS)
    if settings and not found:
        cause = f"config.json says that the checkpoint is already quantized ({method_of(settings)}), and no tensor is."
        raise refusal(cause, "remove quantization_config from config.json, or fetch the checkpoint again.")
    return left | found


def _decoded(name: str, left: dict[str, TensorInfo], settings: Json, method: str) -> dict[str, TensorInfo]:
    """The weight whose codes have this name, if one does. Its parts leave `left`."""
    (owner, _, key), info = name.rpartition("."), left[name]
    if name.endswith("_blocks") and method == "mxfp4":  # [experts, outputs, groups, 16]
        weight, (experts, outputs, groups, width) = name.removesuffix("_blocks"), info.shape
        codes = replace(left.pop(name), shape=(experts, outputs, groups * width))
        own = _scaled({"codes": codes, "scales": left.pop(f"{weight}_scales")}, "FP4", [32])
        return {weight: flipped(own)}  # as transformers holds it
    if method == "mlx" and info.dtype == "U32":
        return _affine(owner, {part: left.pop(f"{owner}.{part}") for part in mlx.PARTS}, settings)
    if key in _WORD_PARTS and info.dtype == "I32":
        parts = {part: left.pop(f"{owner}.{part}") for part in _WORD_PARTS[key] if f"{owner}.{part}" in left}
        return {f"{owner}.weight": _stands_for(parts, method.upper(), _word_shape(owner, parts, settings, method), ())}
    weight = f"{owner}.weight" if key == "weight_packed" else name
    scales = [f"{weight}_scale_inv", f"{weight}_scale", f"{owner}.scale", f"{owner}.qscale_weight"]
    if info.dtype not in _BYTES or len(info.shape) < 2 or not (present := [own for own in scales if own in left]):
        return {}
    if name in present or key.endswith(("scale", "scale_inv", "zero_point")):
        return {}
    names = {"codes": name, "scales": present[0], "zeros": f"{weight}_zero_point", "divisor": f"{weight}_global_scale"}
    kind = "FP8" if info.dtype[0] == "F" else "INT8" if (info.dtype, method) == ("I8", "compressed-tensors") else "FP4"
    weights = scheme_of(owner, settings)["weights"] if method == "compressed-tensors" else {}
    stated = settings.get("weight_block_size") or weights.get("block_structure") or [weights.get("group_size") or 1]
    parts = {part: left.pop(own) for part, own in names.items() if own in left}
    left.pop(f"{weight}_shape", None)
    return {weight: _scaled(parts, kind, [32] if kind == "FP4" and method == "fp8" else stated)}


def _affine(layer: str, parts: dict[str, TensorInfo], settings: Json) -> dict[str, TensorInfo]:
    *experts, outputs, groups = parts["scales"].shape
    shape = (outputs, groups * mlx.grid_of(layer, settings)["group_size"])
    if not mlx.is_stack(layer):
        return {f"{layer}.weight": _stands_for(parts, "MLX", shape, ())}

    def of_expert(info: TensorInfo, number: int) -> TensorInfo:
        size = info.size // experts[0]
        return replace(info, shape=info.shape[1:], offset=info.offset + number * size, size=size)

    return {
        f"{mlx.expert_name(layer, number)}.weight": _stands_for(
            {key: of_expert(own, number) for key, own in parts.items()}, "MLX", shape, ()
        )
        for number in range(experts[0])
    }


def _stands_for(parts: dict[str, TensorInfo], kind: str, shape: tuple[int, ...], block: tuple[int, ...]) -> TensorInfo:
    first = next(iter(parts.values()))
    return TensorInfo(first.file, kind, shape, 0, sum(part.size for part in parts.values()), (), Encoding(parts, block))


def _scaled(parts: dict[str, TensorInfo], kind: str, stated: list[int]) -> TensorInfo:
    """A block's size is the stated one, never the shapes' ratio: the last block can be short."""
    *experts, outputs, width = parts["codes"].shape
    shape, counts = (outputs, width * (2 if kind == "FP4" else 1)), parts["scales"].shape
    if tuple(experts) != counts[: len(experts)] or len(counts) > len(experts) + 2:
        raise ValueError("scales of another rank")
    block = [
        next(own for own in (size, 1, wanted) if math.ceil(size / own) == count)
        for size, count, wanted in zip(shape, (*counts[len(experts) :], 1, 1), (1, *stated)[-2:], strict=False)
    ]
    return _stands_for(parts, kind, (*experts, *shape), tuple(block))


def flipped(info: TensorInfo) -> TensorInfo:
    """For a class that holds the matrix as [inputs, outputs]."""
    assert info.encoding
    *experts, outputs, inputs = info.shape
    return replace(info, shape=(*experts, inputs, outputs), encoding=replace(info.encoding, transposed=True))


def scheme_of(layer: str, settings: Json) -> Json:
    """The compressed-tensors group that names a layer, or else one that names a class."""
    groups = list(settings["config_groups"].values())
    named = (
        group
        for group in groups
        for target in group["targets"]
        if target == layer or (target.startswith("re:") and re.match(target[3:], layer))
    )
    return next(named, next((group for group in groups if "Linear" in group["targets"]), groups[0]))


def _word_shape(layer: str, parts: dict[str, TensorInfo], settings: Json, method: str) -> tuple[int, int]:
    if method == "compressed-tensors":
        outputs, words = parts["weight_packed"].shape
        return outputs, words * 32 // scheme_of(layer, settings)["weights"]["num_bits"]
    outputs, height = parts["scales"].shape[1], parts["qweight"].shape[0]
    if method == "awq":
        return outputs, height
    return outputs, parts["g_idx"].shape[0] if "g_idx" in parts else height * 32 // settings["bits"]


def _take_divisors(left: dict[str, TensorInfo], found: dict[str, TensorInfo]) -> None:
    """AWQ divides some families' activations by stored scales, which comes to dividing the next layer's columns."""
    for name in [name for name, info in left.items() if name.endswith(".scales") and len(info.shape) == 1]:
        parent = name.rsplit(".", 2)[0]
        for weight, info in found.items():
            if info.encoding and weight.rsplit(".", 2)[0] == parent and info.shape[1:] == left[name].shape:
                parts = info.encoding.parts | {"input_divisors": left.pop(name)}
                found[weight] = replace(info, encoding=replace(info.encoding, parts=parts))
                break
