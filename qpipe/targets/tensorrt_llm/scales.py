"""What both layouts store alike: the recipe's names, and 4-bit codes."""

import torch

from qpipe import __version__
from qpipe.checkpoint.packed_layers import unpair_rows
from qpipe.checkpoint.tensors import Array
from qpipe.formats import Format, Fp4Format, IntegerFormat
from qpipe.formats.fp8 import TILE
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json

PRODUCER = {"name": "qpipe", "version": __version__}


def _algorithm(fmt: Format) -> Json:
    if isinstance(fmt, Fp4Format):
        return {"quant_algo": ("" if fmt.rounds_inputs else "W4A16_") + fmt.name.upper(), "group_size": fmt.group_size}
    if isinstance(fmt, IntegerFormat):
        zeros = {"has_zero_point": False, "pre_quant_scale": True}
        return {"quant_algo": "W4A16_AWQ", "group_size": fmt.group_size, **zeros}
    if fmt.input_rounding == "group":
        return {"quant_algo": "fp8_pb_wo", "group_size": TILE}  # TensorRT-LLM knows that name in lower case only
    return {"quant_algo": "FP8" if fmt.input_rounding == "tensor" else "FP8_PER_CHANNEL_PER_TOKEN"}


def quantization(model: QuantizedModel, kv_cache: str | None, excluded: list[str]) -> Json:
    own = _algorithm(model.format(next(iter(model.layers))))
    names = {"quant_algo": own["quant_algo"], "kv_cache_quant_algo": kv_cache and kv_cache.upper()}
    return {**names, **own, "exclude_modules": excluded}


def pair_rows(codes: Array) -> Array:
    """Codes from 0 -> signed nibbles, two neighbouring rows a byte."""
    return (codes[0::2] ^ 8) | (codes[1::2] ^ 8) << 4


def widened(weight: torch.Tensor, scales: torch.Tensor | None, factors: torch.Tensor | None) -> torch.Tensor:
    """A stored weight in float32, as its layer applies it."""
    if scales is None or weight.dtype == torch.float8_e4m3fn:
        return weight.float() if scales is None else weight.float() * scales
    steps = unpair_rows(weight).float().sub_(8).unflatten(1, (scales.shape[1], -1))
    return (steps * scales[..., None]).flatten(1) * (1 if factors is None else factors.float())
