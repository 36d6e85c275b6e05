"""Writes safetensors files of any size with one layer in memory."""

import json
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qpipe.checkpoint.source import INDEX_FILE
from qpipe.checkpoint.tensors import NUMPY_TYPES, Array
from qpipe.support.files import Json, write_json

FP8_BYTES = np.dtype("V1")  # NumPy has no E4M3
SHARD_BYTES = 5 * 10**9
_NAMES: dict[np.dtype[Any], str] = {np.dtype(own): name for name, own in NUMPY_TYPES.items()}
_NAMES[FP8_BYTES] = "F8_E4M3"

Layout = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]


@dataclass(frozen=True)
class Group:
    """The tensors `prefix.key`. A header needs their shapes first, so one group of each `kind` is made twice."""

    prefix: str
    make: Callable[[], dict[str, Array]]
    kind: Hashable = None

    def name_of(self, key: str) -> str:
        return f"{self.prefix}.{key}" if self.prefix else key


def _layouts(groups: list[Group]) -> list[Layout]:
    known: dict[Hashable, Layout] = {}
    for group in groups:
        if (key := group.kind or group.prefix) not in known:
            known[key] = {name: (array.dtype, array.shape) for name, array in group.make().items()}
    return [{own.name_of(key): entry for key, entry in known[own.kind or own.prefix].items()} for own in groups]


def _size(layout: Layout) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout.values())


def write_file(path: Path, groups: list[Group], layouts: list[Layout] | None = None, label: str = "pt") -> None:
    merged = {name: entry for layout in layouts or _layouts(groups) for name, entry in layout.items()}
    header: Json = {"__metadata__": {"format": label}}
    end = 0
    for name, (dtype, shape) in sorted(merged.items(), key=lambda item: -item[1][0].itemsize):  # so all are aligned
        start, end = end, end + dtype.itemsize * math.prod(shape)
        header[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for group in groups:
            for key, array in group.make().items():
                name = group.name_of(key)
                assert (array.dtype, array.shape) == merged[name], name
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def write_shards(folder: Path, groups: list[Group], saved: Callable[[Path], None], label: str = "pt") -> None:
    """model.safetensors, or shards and their index."""
    layouts, starts, used = _layouts(groups), [0], 0
    for number, layout in enumerate(layouts):
        if used and used + _size(layout) > SHARD_BYTES:
            starts, used = [*starts, number], 0
        used += _size(layout)
    index: dict[str, str] = {}
    for number, part in enumerate(map(slice, starts, [*starts[1:], None]), 1):
        name = f"model-{number:05}-of-{len(starts):05}.safetensors" if len(starts) > 1 else "model.safetensors"
        write_file(folder / name, groups[part], layouts[part], label)
        saved(folder / name)
        index |= {key: name for layout in layouts[part] for key in layout}
    if len(starts) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(map(_size, layouts))}, "weight_map": index})
