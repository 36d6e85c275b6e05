"""MLX's tensors and settings."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.checkpoint.mlx import stack_name
from qpipe.checkpoint.tensors import Array, to_float32, to_type
from qpipe.formats import AffineFormat
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json, write_json
from qpipe.targets._transformers.tensor_files import Group, write_shards
from qpipe.targets._transformers.writer import float_tensor, write_side_files
from qpipe.targets.mlx.config import spelled_out


def _tensors(model: QuantizedModel, name: str) -> dict[str, Array]:
    """Of a layer, or of a float tensor. What a fold changed is exact in the model's type."""
    (layer, _, key), dtype = name.rpartition("."), model.source.tensor_map.dtype
    if key == "weight" and layer in model.layers:
        weight = model.quantized(layer)
        scales, biases = (to_type(np.asarray(own), dtype) for own in (weight.scales, weight.zeros))
        return {"weight": weight.codes.view(np.uint32), "scales": scales, "biases": biases}
    changed = model.stored(name)
    if changed is not None and np.array_equal(to_float32(own := to_type(to_float32(changed), dtype)), changed):
        return {key: own}
    return float_tensor(model, name, key)


def _stacked(model: QuantizedModel, names: list[str]) -> dict[str, Array]:
    experts = [_tensors(model, name) for name in names]
    return {key: np.stack([own[key] for own in experts]) for key in experts[0]}


def write_build(model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
    tensor_map, groups, stacks = model.source.tensor_map, list[Group](), dict[str, list[str]]()
    grids = dict[str, tuple[int, int]]()
    for name in (name for name in tensor_map.used if name not in tensor_map.mtp):
        layer, linear = name.rpartition(".")[0], model.info.by_weight.get(name)
        place = stack_name(layer) if linear and linear.expert is not None else layer
        fmt = model.format(layer) if linear and layer in model.layers else None
        if isinstance(fmt, AffineFormat):
            grids[place] = fmt.group_size, fmt.bits
        if place == layer:
            groups.append(Group(layer, partial(_tensors, model, name), (linear.shape, fmt) if linear and fmt else name))
        else:
            stacks.setdefault(place, []).append(name)
    for place, names in stacks.items():
        names.sort(key=lambda name: model.info.by_weight[name].expert or 0)
        groups.append(Group(place, partial(_stacked, model, names), place))
    write_shards(folder, groups, saved, "mlx")
    write_side_files(model.source, folder, {})
    config = spelled_out(folder, model.info)
    write_json(folder / "config.json", config | (_settings(grids) if grids else {}))


def _settings(grids: dict[str, tuple[int, int]]) -> Json:
    ((usual, _),) = Counter(grids.values()).most_common(1)
    settings: Json = {"group_size": usual[0], "bits": usual[1], "mode": "affine"}
    settings |= {name: {"group_size": own[0], "bits": own[1]} for name, own in grids.items() if own != usual}
    return {"quantization": settings, "quantization_config": settings}
