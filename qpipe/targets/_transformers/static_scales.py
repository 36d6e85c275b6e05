"""The scales that come from measured activations. Exports use them, so this imports no torch."""

from functools import partial

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.formats import FP8_LARGEST, scale_of
from qpipe.formats.fp4 import NVFP4_LARGEST
from qpipe.solver.store import QuantizedModel
from qpipe.targets._transformers.tensor_files import Group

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
