"""A linear layer's stored tensors -> its weight, as GPTQ, AWQ, compressed-tensors, ModelOpt and MLX store it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.packed_weights import ByteWeight, Fp4Weight, GroupedWeight, Weight
from qpipe.checkpoint.quantized import PACKED_FORMS, check_form, gptq_version, method_of, scheme_of
from qpipe.checkpoint.words import AWQ_ORDER, unpack_words
from qpipe.errors import refusal
from qpipe.support.files import Json

_TILE = 128
MARKS = ("qweight", "weight_packed", "weight_scale", "biases")  # a layer with one of these tensors is quantized


@dataclass(frozen=True)
class StoredLayer:
    name: str
    tensors: dict[str, Tensor]  # by the last part of their names
    outputs: int
    inputs: int
    transposed: bool = False  # a tensor named `weight` is [inputs, outputs]

    def get(self, key: str) -> Tensor:
        if key not in self.tensors:
            fix = "fetch the checkpoint again, and check that its settings belong to these weights."
            raise refusal(f"the checkpoint has no {self.name}.{key}.", fix)
        return self.tensors[key]

    def need(self, key: str, *shape: int) -> Tensor:
        """-1 in the shape takes any size."""
        found = self.get(key)
        if found.ndim != len(shape) or not all(
            size in (-1, own) and own for size, own in zip(shape, found.shape, strict=True)
        ):
            cause = (
                f"{self.name}.{key} is {list(found.shape)}, which does not fit a layer of {self.inputs} inputs and "
                f"{self.outputs} outputs in this format."
            )
            raise refusal(cause, "check that config.json and the quantization's settings belong to these weights.")
        return found

    def codes(self, key: str, rows: int, count: int, bits: int, across: bool = False) -> Tensor:
        """[rows, count] from words that run along a row, or with `across` down a column."""
        shape = (rows, -(-count * bits // 32))
        words = self.need(key, *shape[::-1]).T if across else self.need(key, *shape)
        if words.dtype not in (torch.int32, torch.uint32):
            raise refusal(f"{self.name}.{key} is {words.dtype}, not int32.", "use a checkpoint in the plain format.")
        return torch.from_numpy(unpack_words(words.numpy(), bits, count))

    @property
    def bias(self) -> Tensor | None:
        """AutoGPTQ stores zeros where a layer has none."""
        return (
            self.need("bias", self.outputs).float() if "bias" in self.tensors and self.tensors["bias"].any() else None
        )

    def group_size(self, groups: int, stated: object = None) -> int:
        if isinstance(stated, int) and stated > 0 and -(-self.inputs // stated) == groups:
            return min(stated, self.inputs)
        if self.inputs % groups:
            cause = f"{self.name} has {groups} groups of scales for {self.inputs} inputs."
            raise refusal(cause, "correct group_size in the quantization's settings.")
        return self.inputs // groups


Reader = Callable[[StoredLayer, Json], Weight]


def _gptq(layer: StoredLayer, settings: Json) -> Weight:
    """Bits and groups are read off the shapes, so layers may differ from one another."""
    scales, height = layer.need("scales", -1, layer.outputs).T.float(), len(layer.need("qweight", -1, layer.outputs))
    stated = settings.get("bits")
    bits = next(
        (own for own in (stated, 2, 3, 4, 8) if own in (2, 3, 4, 8) and -(-layer.inputs * own // 32) == height), 4
    )
    codes, groups = layer.codes("qweight", layer.outputs, layer.inputs, bits, across=True), scales.shape[1]
    zeros, size = (
        layer.codes("qzeros", groups, layer.outputs, bits),
        layer.group_size(groups, settings.get("group_size")),
    )
    if gptq_version(settings) == "gptq":
        zeros = _plus_one(zeros, bits)
    middle, order = 2 ** (bits - 1), None
    for wrong, right in ((middle + 1, "gptq_v2"), (middle - 1, "gptq")):
        if settings.get("sym") and (zeros == wrong).all():
            cause = f"{layer.name} is symmetric, and has zero points of {wrong}: its format is labelled wrongly."
            raise refusal(cause, f"pass checkpoint_format={right!r}.")
    if "g_idx" in layer.tensors or (settings.get("desc_act") and groups > 1 and not settings.get("static_groups")):
        index, plain = layer.need("g_idx", layer.inputs).long(), torch.arange(layer.inputs) // size
        if not torch.equal(index.sort().values, plain):
            raise refusal(
                f"{layer.name}.g_idx does not put {size} inputs in each group.", "fetch the checkpoint again."
            )
        order = None if torch.equal(index, plain) else index.argsort(stable=True)
    return GroupedWeight(codes if order is None else codes[:, order], scales, zeros.T, bits, size, layer.bias, order)


def _plus_one(zeros: Tensor, bits: int) -> Tensor:
    """The first format stores zero - 1. GPTQModel subtracts from whole words, so a zero of 0 borrows from the next."""
    raised, fields = zeros.int() + 1, 32 // bits
    for place in range(1, fields) if bits != 3 else ():
        taking = raised[:, place::fields]
        taking += raised[:, place - 1 :: fields][:, : taking.shape[1]] >> bits
    return (raised & (2**bits - 1)).to(torch.uint8)


def _awq(layer: StoredLayer, settings: Json) -> Weight:
    scales = layer.need("scales", -1, layer.outputs).T.float()
    groups, places = scales.shape[1], torch.from_numpy(np.argsort(AWQ_ORDER))
    codes, zeros = (
        layer.codes(key, rows, layer.outputs, 4).reshape(rows, -1, 8)[..., places].flatten(1).T
        for key, rows in (("qweight", layer.inputs), ("qzeros", groups))
    )
    return GroupedWeight(codes, scales, zeros, 4, layer.group_size(groups), layer.bias)


def _compressed(layer: StoredLayer, settings: Json) -> Weight:
    if not (schemes := list((settings.get("config_groups") or {}).values())):
        raise refusal("the quantization_config in config.json has no config_groups.", "fetch the checkpoint again.")
    scheme = scheme_of(layer.name, settings)
    inputs = scheme.get("input_activations")
    if "weight_packed" in layer.tensors and layer.tensors["weight_packed"].dtype == torch.uint8:
        divisors = (layer.tensors.get(f"{own}_global_scale") for own in ("weight", "input"))
        return _fp4(layer, "weight_packed", *(None if own is None else 1 / own.float() for own in divisors))
    if "weight_packed" not in layer.tensors:
        if any(
            key in layer.tensors and layer.tensors[key].float().any()
            for key in ("weight_zero_point", "input_zero_point")
        ):
            raise refusal(f"{layer.name} has 8-bit products with zero points.", "load it with transformers.")
        is_tiled = scheme["weights"].get("block_structure") == [_TILE, _TILE]
        return _bytes(layer, bool(inputs), bool(inputs and not inputs.get("dynamic")), is_tiled)
    width, scales = (
        layer.need("weight_packed", layer.outputs, -1).shape[1],
        layer.need("weight_scale", layer.outputs, -1),
    )
    schemes = [own for own in schemes if own["weights"].get("type") != "float"] or schemes
    stated = [own["weights"]["num_bits"] for own in schemes]
    bits = next((own for own in stated if -(-layer.inputs * own // 32) == width), stated[0])
    groups, zeros = scales.shape[1], torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
    if "weight_zero_point" in layer.tensors or not any(own["weights"].get("symmetric", True) for own in schemes):
        zeros = layer.codes("weight_zero_point", groups, layer.outputs, bits, across=True).T
    codes, order = layer.codes("weight_packed", layer.outputs, layer.inputs, bits), None
    if "weight_g_idx" in layer.tensors:  # in files of older releases
        codes = codes[:, (order := layer.need("weight_g_idx", layer.inputs).argsort(stable=True))]
    return GroupedWeight(codes, scales.float(), zeros, bits, layer.group_size(groups), layer.bias, order)


def _fp4(layer: StoredLayer, key: str, global_scale: Tensor | None, input_scale: Tensor | None) -> Fp4Weight:
    """MXFP4's inputs stay float, as on a GPU without 4-bit products."""
    is_mx = layer.get("weight_scale").dtype != torch.float8_e4m3fn
    scales = layer.need("weight_scale", layer.outputs, layer.inputs // (32 if is_mx else 16))
    if scales.dtype.itemsize > 1 or not (is_mx or (global_scale is not None and global_scale.numel() == 1)):
        cause = f"{layer.name} has 4-bit floats, with scales that are neither NVFP4's nor MXFP4's."
        raise refusal(cause, "fetch the checkpoint again, or load it with transformers.")
    factors = (torch.ones(1) if global_scale is None else global_scale.float()).reshape(1, 1).expand(layer.outputs, 1)
    fixed = None if is_mx or input_scale is None else input_scale.float().reshape(1)
    codes, scales = (
        layer.need(key, layer.outputs, layer.inputs // 2),
        scales.view(torch.float8_e8m0fnu) if is_mx else scales,
    )
    return Fp4Weight(codes, scales, factors, layer.bias, fixed is not None, fixed)


def _mlx(layer: StoredLayer, settings: Json) -> Weight:
    scales, words = layer.need("scales", layer.outputs, -1).float(), layer.need("weight", layer.outputs, -1).shape[1]
    scales = torch.where(scales == 0, 2.0**-60, scales)
    zeros, bits = -layer.need("biases", *scales.shape).float() / scales, min(max(32 * words // layer.inputs, 1), 8)
    codes = layer.codes("weight", layer.outputs, layer.inputs, bits)
    return GroupedWeight(codes, scales, zeros, bits, layer.group_size(scales.shape[1]), layer.bias)


def _bytes(layer: StoredLayer, rounds_inputs: bool, is_static: bool, is_tiled: bool) -> ByteWeight:
    shape = (layer.outputs, layer.inputs)
    codes = layer.need("weight", *shape[::-1]).T if layer.transposed else layer.need("weight", *shape)
    scales = layer.tensors["weight_scale"].float()
    if is_tiled and shape[1] % _TILE == 0 and scales.numel() == -(-shape[0] // _TILE) * (shape[1] // _TILE):
        scales = scales.reshape(-1, shape[1] // _TILE).repeat_interleave(_TILE, 0)[: shape[0]]
        return ByteWeight(codes, scales, layer.bias, rounds_inputs)
    fixed = layer.get("input_scale") if is_static else layer.tensors.get("input_scale")
    if codes.dtype not in (torch.int8, torch.float8_e4m3fn) or scales.shape not in ((), (1,), shape[:1], (shape[0], 1)):
        cause = f"{layer.name} is {codes.dtype} with scales of shape {list(scales.shape)}."
        raise refusal(
            cause,
            "qpipe runs int8 and E4M3 with a scale a tensor, a row or a whole tile of 128; load it with transformers.",
        )
    fixed = None if fixed is None else fixed.float().reshape(1)
    return ByteWeight(codes, scales.reshape(-1, 1).expand(shape[0], 1), layer.bias, rounds_inputs, fixed)


def unpair_rows(pairs: Tensor) -> Tensor:
    """ModelOpt's bytes hold the signed codes of two neighbouring rows. The result counts from 0."""
    pairs = pairs.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1) ^ 8


def _modelopt(layer: StoredLayer, settings: Json) -> Weight:
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm.endswith("FP4"):
        inputs = layer.get("input_scale") if algorithm == "NVFP4" else None
        return _fp4(layer, "weight", layer.tensors.get("weight_scale_2"), inputs)
    if algorithm != "W4A16_AWQ":
        return _bytes(layer, rounds_inputs=True, is_static=algorithm == "FP8", is_tiled=algorithm == "FP8_PB_WO")
    codes = unpair_rows(layer.need("weight", layer.outputs // 2, layer.inputs))
    scales = layer.need("weight_scale", layer.outputs, -1)
    factors = (
        layer.need("pre_quant_scale", layer.inputs).float() if "pre_quant_scale" in layer.tensors else torch.ones(())
    )
    zeros, size = torch.full(scales.shape, 8, dtype=torch.uint8), layer.group_size(scales.shape[1])
    return GroupedWeight(
        codes, scales.float(), zeros, 4, size, layer.bias, None, None if (factors == 1).all() else factors
    )


_READERS: dict[str, Reader] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "mlx": _mlx,
}
_FORMS = PACKED_FORMS | {
    "modelopt": ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W4A16_AWQ", "NVFP4", "W4A16_NVFP4", "W4A16_MXFP4")
}


def reader_of(settings: Json, any_form: bool = False) -> Reader:
    """`settings` is a checkpoint's quantization_config. `any_form` is for a caller that has checked it."""
    return _READERS[method_of(settings) if any_form else check_form(settings, _FORMS)]
