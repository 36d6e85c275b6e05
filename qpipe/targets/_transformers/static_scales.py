"""The scales that come from measured activations, and the rounding that a runtime does with them."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.formats import FP8_LARGEST, Format, IntegerFormat, scale_of
from qpipe.formats.fp4 import NVFP4_LARGEST
from qpipe.model.info import Linear
from qpipe.model.stream import Hooks
from qpipe.runtime.inputs import FP8_GROUP, as_nvfp4, rounded
from qpipe.solver.store import QuantizedModel
from qpipe.targets._transformers.tensor_files import Group

_KV_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
_LARGEST = {"tensor": FP8_LARGEST, "fp4": NVFP4_LARGEST}


def input_scale(model: QuantizedModel, layer: str) -> float | None:
    """None for a layer whose inputs need none."""
    largest = _LARGEST.get(str(model.format(layer).input_rounding)) if layer in model.layers else None
    return largest and scale_of([model.amax(f"{layer}.input")], largest)


def kv_scale(model: QuantizedModel, index: int, parts: str, kv_cache: str) -> float:
    """For "k", "v", or "kv" where they share one."""
    found = [model.amax(f"{model.spec.block_name(index)}.{part}") for part in parts]
    return scale_of(found, FP8_LARGEST if kv_cache == "fp8" else 127)


def attention_of(model: QuantizedModel, index: int) -> str:
    return model.spec.block(index)["attention_out"].name.rpartition(".")[0]


def kv_groups(model: QuantizedModel, kv_cache: str | None, place: str, shape: tuple[int, ...]) -> list[Group]:
    """`place` follows the attention's name, and has {} for k or v."""

    def tensors(index: int, part: str) -> dict[str, Array]:
        return {f"{part}_scale": np.full(shape, kv_scale(model, index, part, str(kv_cache)), np.float32)}

    return [
        Group(attention_of(model, index) + place.format(part), partial(tensors, index, part), ("KV scale", part))
        for index in range(len(model.info.blocks) if kv_cache else 0)
        for part in "kv"
    ]


def _as_taken(fmt: Format, values: Tensor, scale: float | None) -> Tensor:
    if fmt.input_rounding == "fp4":
        return as_nvfp4(values, scale or 1)
    dtype = torch.int8 if isinstance(fmt, IntegerFormat) else torch.float8_e4m3fn
    return rounded(values, dtype, scale, FP8_GROUP * (fmt.input_rounding == "group"))


def rounding_hooks(
    model: QuantizedModel,
    of_layer: Callable[[str], float | None],
    kv_cache: str | None,
    of_cache: Callable[[int, str], float],
) -> Hooks:
    """With these static scales."""
    formats = {name: (fmt, of_layer(name)) for name in model.layers if (fmt := model.format(name)).input_rounding}

    def inputs(linears: list[Linear], values: Tensor) -> Tensor:
        fmt, scale = formats.get(linears[0].name, (None, None))
        return values if fmt is None else _as_taken(fmt, values, scale)

    def cached(index: int, part: str, heads: Tensor) -> Tensor:
        return rounded(heads, _KV_TYPES[str(kv_cache)], of_cache(index, part))

    return Hooks(inputs, cached if kv_cache else None)
