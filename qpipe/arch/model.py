"""A model whose tensors are read on demand, and the manifest that describes it."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.arch.matching import TensorMap
from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.tensors import (
    BLOCK_DTYPES,
    Array,
    RowReader,
    Rows,
    TensorInfo,
    decode_blocks,
    map_tensor,
    to_float32,
    view_tensor,
)
from qpipe.config.typed import build
from qpipe.support.files import Json, check_version, read_json
from qpipe.support.reading import fits_page_cache

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
_MERGED_ROWS = 256


def describe(spec: ModelSpec, tensors: TensorMap, config: Json, hashes: dict[str, str]) -> Json:
    """The load stage's manifest. It holds no path, so equal files anywhere share one cache entry."""
    described = {"files": hashes, "config": config, "spec": asdict(spec), "tensors": asdict(tensors)}
    return {"format_version": FORMAT_VERSION, **described}


def is_derived(spec: ModelSpec, tensors: TensorMap, name: str) -> bool:
    """Whether a tensor is computed from the stored one as it is read, and so is float32."""
    is_changed = name in tensors.updates or tensors.used[name].dtype in BLOCK_DTYPES
    return is_changed or _gets_one(spec, tensors, name) or (spec.normed_head and name == spec.head.weight)


def float_size(spec: ModelSpec, tensors: TensorMap, name: str) -> int:
    """The bytes of a tensor in a build that leaves it float."""
    info = tensors.used[name]
    return 4 * math.prod(info.shape) if is_derived(spec, tensors, name) else info.size


def _gets_one(spec: ModelSpec, tensors: TensorMap, name: str) -> bool:
    return spec.norm_adds_one and name.endswith(".weight") and len(tensors.used[name].shape) == 1


@dataclass(frozen=True)
class _DerivedRows:
    shape: tuple[int, ...]
    read: Callable[[slice], Array]
    dtype = np.dtype(np.float32)

    def __getitem__(self, rows: slice) -> Array:
        return self.read(rows)


class FloatModel:
    """The source model. `side_files` holds the manifest, config.json and the tokenizer; `folder` the weights.

    Tensors come in the one form that the rest of qpipe knows: matrices as [outputs, inputs] with any adapter merged,
    and the gains of norms as the factors that they are.
    """

    def __init__(self, side_files: Path, folder: Path) -> None:
        manifest = check_version(read_json(side_files / MANIFEST), FORMAT_VERSION, side_files / MANIFEST)
        self.side_files, self.folder = side_files, folder
        self.spec = build(ModelSpec, manifest["spec"])
        self.tensor_map = build(TensorMap, manifest["tensors"])
        self.config: Json = manifest["config"]  # the language model's
        self.hashes: dict[str, str] = manifest["files"]
        self._fits_page_cache = fits_page_cache(sum(info.size for info in self.tensor_map.used.values()))

    def view(self, info: TensorInfo) -> Array:
        return view_tensor(self.folder, info)

    def raw(self, name: str) -> Array:
        """A whole tensor: in its stored type and mapped from the file, unless it is derived."""
        if is_derived(self.spec, self.tensor_map, name):
            return self.floats(name)
        return map_tensor(self.folder, self.tensor_map.used[name])

    def rows(self, name: str) -> Rows:
        """A matrix for one pass from top to bottom."""
        info = self.tensor_map.used[name]
        if is_derived(self.spec, self.tensor_map, name):
            return _DerivedRows(info.shape, partial(self.floats, name))
        return self.view(info) if info.strides else RowReader(self.folder, info, self._fits_page_cache)

    def floats(self, name: str, rows: Array | slice = slice(None)) -> Array:
        """A tensor, or some of its rows, in float32."""
        values = self.merged(name, rows)
        if _gets_one(self.spec, self.tensor_map, name):
            values += 1
        if self.spec.normed_head and name == self.spec.head.weight:
            values /= _lengths(values)
        return values

    def merged(self, name: str, rows: Array | slice = slice(None)) -> Array:
        """The values that the model's own code would hold."""
        info, update = self.tensor_map.used[name], self.tensor_map.updates.get(name)
        stored = self.view(info)[rows]
        values = decode_blocks(stored, info.dtype) if info.dtype in BLOCK_DTYPES else to_float32(stored)
        if update is None:
            return values
        # In float64, so that the result does not depend on how the rows are cut or the product is threaded.
        left, right = to_float32(self.view(update.left)[rows]), to_float32(self.view(update.right)).astype(np.float64)
        for at in range(0, len(values), _MERGED_ROWS):
            values[at : at + _MERGED_ROWS] += update.scale * (left[at : at + _MERGED_ROWS] @ right)
        if update.lengths:
            values *= to_float32(self.view(update.lengths)[rows])[:, None] / _lengths(values)
        return values


def _lengths(rows: Array) -> Array:
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)), 1e-12)[:, None]
