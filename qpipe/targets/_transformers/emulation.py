"""The rounding that a runtime does to a build's inputs and KV cache, as hooks on the dequantized model."""

from collections.abc import Callable

import torch
from torch import Tensor

from qpipe.formats import Format, IntegerFormat
from qpipe.model.info import Linear
from qpipe.model.stream import Hooks
from qpipe.runtime.inputs import FP8_GROUP, as_nvfp4, rounded
from qpipe.solver.store import QuantizedModel

_KV_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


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
