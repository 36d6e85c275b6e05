"""A model whose tensors are read on demand, and the manifest that describes it."""

from dataclasses import asdict
from pathlib import Path

from qpipe.arch.matching import TensorMap
from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.tensors import Array, RowReader, TensorInfo, map_tensor, to_float32
from qpipe.config.typed import build
from qpipe.support.files import Json, check_version, read_json
from qpipe.support.reading import fits_page_cache

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


def describe(spec: ModelSpec, tensors: TensorMap, hashes: dict[str, str]) -> Json:
    """The load stage's manifest. It holds no path, so equal files anywhere share one cache entry."""
    return {"format_version": FORMAT_VERSION, "files": hashes, "spec": asdict(spec), "tensors": asdict(tensors)}


class FloatModel:
    """The source model. `side_files` holds the manifest, config.json and the tokenizer; `folder` the weights."""

    def __init__(self, side_files: Path, folder: Path) -> None:
        manifest = check_version(read_json(side_files / MANIFEST), FORMAT_VERSION, side_files / MANIFEST)
        self.side_files, self.folder = side_files, folder
        self.spec = build(ModelSpec, manifest["spec"])
        self.tensor_map = build(TensorMap, manifest["tensors"])
        self.hashes: dict[str, str] = manifest["files"]
        self._fits_page_cache = fits_page_cache(sum(info.size for info in self.tensor_map.used.values()))

    def mapped(self, info: TensorInfo) -> Array:
        return map_tensor(self.folder, info)

    def raw(self, name: str) -> Array:
        """A tensor in its stored type, mapped from the file."""
        return self.mapped(self.tensor_map.used[name])

    def rows(self, name: str) -> RowReader:
        """A matrix for one pass from top to bottom."""
        return RowReader(self.folder, self.tensor_map.used[name], self._fits_page_cache)

    def floats(self, name: str, rows: Array | slice = slice(None)) -> Array:
        """A tensor, or some of its rows, in float32."""
        return to_float32(self.raw(name)[rows])
