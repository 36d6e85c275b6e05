"""A model whose tensors are read on demand, and the manifest that describes it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.checkpoint.quantized import method_of
from qpipe.checkpoint.tensors import BLOCK_DTYPES, Array, RowReader, Rows, decode_blocks, to_float32, view_tensor
from qpipe.checkpoint.widening import Widener
from qpipe.model.info import ModelInfo, info_of
from qpipe.model.mapped.spec import ModelSpec
from qpipe.model.tensors import TensorMap, View, is_float, tensor_map_of
from qpipe.support.files import Json, check_version, read_json
from qpipe.support.reading import fits_page_cache

MANIFEST = "manifest.json"
FORMAT_VERSION = 2
_MERGED_ROWS = 256


@dataclass(frozen=True)
class Description:
    """All that the plan found out about a checkpoint. It holds no path, so equal files share one cache entry."""

    info: ModelInfo
    tensors: TensorMap
    config: Json  # for a build's config.json: the language model's alone, if its vision part is left out
    changes: Json  # that an adapter makes to the language model's config
    quantization: Json  # the source's own settings, if it is quantized
    runs_own_code: bool

    @property
    def quantized_as(self) -> str:
        """How the source itself is quantized; empty if it is not."""
        if self.quantization:
            return method_of(self.quantization)
        return ", ".join(sorted({info.dtype for info in self.tensors.stored.values()} & set(BLOCK_DTYPES)))

    def manifest(self, hashes: dict[str, str]) -> Json:
        return {"format_version": FORMAT_VERSION, "files": hashes, **asdict(self)}


def description_of(manifest: Json) -> Description:
    plain = (manifest[key] for key in ("config", "changes", "quantization", "runs_own_code"))
    return Description(info_of(manifest["info"]), tensor_map_of(manifest["tensors"]), *plain)


@dataclass(frozen=True)
class _ComputedRows:
    shape: tuple[int, ...]
    read: Callable[[slice], Array]
    dtype = np.dtype(np.float32)

    def __getitem__(self, rows: slice) -> Array:
        return self.read(rows)


class SourceModel:
    """`side_files` holds the manifest, config.json and the tokenizer; `folder` the weights.

    Matrices come as [outputs, inputs], widened if they are quantized, and with any adapter merged.
    """

    def __init__(self, side_files: Path, folder: Path) -> None:
        manifest = check_version(read_json(side_files / MANIFEST), FORMAT_VERSION, side_files / MANIFEST)
        self.side_files, self.folder, self.described = side_files, folder, description_of(manifest)
        self.info, self.tensor_map, self.config = self.described.info, self.described.tensors, self.described.config
        self.hashes: dict[str, str] = manifest["files"]
        self._widener = Widener(folder, self.described.quantization)
        self._fits_page_cache = fits_page_cache(sum(info.size for info in self.tensor_map.infos()))

    def __reduce__(self) -> tuple[type["SourceModel"], tuple[Path, Path]]:
        return SourceModel, (self.side_files, self.folder)

    @property
    def spec(self) -> ModelSpec:
        return self.info.mapped

    def _is_normed(self, name: str) -> bool:
        return self.info.spec is not None and self.info.spec.normed_head and name == self.info.head.weight

    def is_computed(self, name: str) -> bool:
        return self.tensor_map.is_computed(name) or self._is_normed(name)

    def mapped(self, view: View) -> Array:
        stored = view_tensor(self.folder, self.tensor_map.stored[view.stored])
        stored = stored if view.expert is None else stored[view.expert]
        stored = stored.T if view.transposed else stored
        return stored[view.first :: view.step][: view.shape[0]] if view.shape else stored

    def raw(self, name: str) -> Array:
        """A whole tensor: in its stored type and mapped from the file, unless it is computed."""
        if self.is_computed(name):
            return self.floats(name)
        return np.require(self.mapped(self.tensor_map.used[name]), requirements=("C", "A"))

    def rows(self, name: str) -> Rows:
        """A matrix for one pass from top to bottom."""
        view, info = self.tensor_map.used[name], self.tensor_map.info(name)
        if self.is_computed(name):
            return _ComputedRows(view.shape, partial(self.floats, name))
        if info.strides or view.transposed or view.step > 1:
            return self.mapped(view)
        skipped = ((view.expert or 0) * info.shape[-2] + view.first) * (info.size // int(np.prod(info.shape[:-1])))
        own = replace(info, shape=view.shape, offset=info.offset + skipped)
        return RowReader(self.folder, own, self._fits_page_cache)

    def floats(self, name: str, rows: Array | slice = slice(None)) -> Array:
        """A tensor, or some of its rows, in float32."""
        values = self.merged(name, rows)
        return values / _lengths(values).astype(np.float32) if self._is_normed(name) else values

    def merged(self, name: str, rows: Array | slice = slice(None)) -> Array:
        """The values that the model's own code would hold, whatever a mapping says."""
        values, update = self.read(self.tensor_map.used[name], rows), self.tensor_map.updates.get(name)
        if update is None:
            return values
        left, right = (view_tensor(self.folder, factor) for factor in (update.left, update.right))
        # In float64, so that the result does not depend on how the rows are cut or the product is threaded.
        left, right = to_float32(left[rows]), to_float32(right).astype(np.float64)
        for at in range(0, len(values), _MERGED_ROWS):
            values[at : at + _MERGED_ROWS] += update.scale * (left[at : at + _MERGED_ROWS] @ right)
        if update.lengths:
            values *= to_float32(view_tensor(self.folder, update.lengths)[rows])[:, None] / _lengths(values)
        return values

    def read(self, view: View, rows: Array | slice = slice(None)) -> Array:
        info = self.tensor_map.stored[view.stored]
        if info.encoding is None:
            stored = self.mapped(view)[rows if view.shape else ...]
            if info.dtype in BLOCK_DTYPES:
                return decode_blocks(stored, info.dtype)
            return np.asarray(to_float32(stored)) if is_float(info) else np.array(stored)
        if len(view.shape) == 2 and view.transposed == info.encoding.transposed:
            return self._widener.rows(view.stored, info, view.expert, np.array(view.rows)[rows])
        every = np.arange(info.shape[-1 if info.encoding.transposed else -2])
        experts = range(view.shape[0]) if len(view.shape) == 3 else [view.expert]
        whole = np.stack([self._widener.rows(view.stored, info, expert, every) for expert in experts])
        whole = whole.swapaxes(1, 2) if view.transposed != info.encoding.transposed else whole
        return np.ascontiguousarray(whole.reshape(view.shape)[rows])


def _lengths(rows: Array) -> Array:
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)), 1e-12)[:, None]
