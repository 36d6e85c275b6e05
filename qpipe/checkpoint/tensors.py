"""Safetensors headers, and tensors mapped one at a time.

NumPy has no bfloat16, so BF16 tensors are arrays of uint16 throughout qpipe; `to_float32` widens them.
"""

import json
import math
import mmap
import os
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qpipe.errors import Refusal, refusal
from qpipe.support.files import refuse_lfs_pointer
from qpipe.support.reading import read_into

Array = NDArray[Any]

FLOAT_TYPES = ("BF16", "F16", "F32")
# GGUF's block types that the `gguf` package decodes.
BLOCK_DTYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0", "MXFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)
NUMPY_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "U8": "u1", "I32": "<i4", "I64": "<i8"}
NUMPY_TYPES |= {"F64": "<f8", "I16": "<i2", "I8": "i1", "BOOL": "?", "U32": "<u4"}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAPPED = weakref.WeakValueDictionary[tuple[int, int, int], mmap.mmap]()


@dataclass(frozen=True)
class TensorInfo:
    file: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    size: int
    strides: tuple[int, ...] = ()  # in values; empty where the rows simply follow one another
    encoding: "Encoding | None" = None  # of a quantized checkpoint's weight, whose `dtype` then names its kind

    @property
    def parts(self) -> list["TensorInfo"]:
        """What is read from the files."""
        return list(self.encoding.parts.values()) if self.encoding else [self]


@dataclass(frozen=True)
class Encoding:
    parts: dict[str, TensorInfo]
    block: tuple[int, ...]  # the rows and columns that share a scale; empty for codes that are packed in words
    transposed: bool = False  # the tensor's shape is [inputs, outputs], which the parts never are


class Rows(Protocol):
    """A matrix that gives a slice of its rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


@dataclass(frozen=True)
class Header:
    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]


def info_of(record: dict[str, Any]) -> TensorInfo:
    """The inverse of `asdict`."""
    encoding = record["encoding"]
    if encoding:
        parts = {key: info_of(part) for key, part in encoding["parts"].items()}
        encoding = Encoding(parts, tuple(encoding["block"]), encoding["transposed"])
    shape, strides = tuple(record["shape"]), tuple(record["strides"])
    return TensorInfo(record["file"], record["dtype"], shape, record["offset"], record["size"], strides, encoding)


def _damaged(path: Path, how: str) -> Refusal:
    return refusal(f"{path} {how}.", "download or copy the file again.")


def read_header(path: Path) -> Header:
    """The header, checked against the file's size. No weight is read."""
    try:
        with path.open("rb") as file:
            start, actual = file.read(64), path.stat().st_size
            refuse_lfs_pointer(start, path)
            length = int.from_bytes(start[:8], "little")
            if start[8:9] not in (b"{", b""):
                raise _damaged(path, "is not a safetensors file")
            if length > MAX_HEADER_BYTES:
                raise _damaged(
                    path, f"is not a safetensors file, or its header is past the limit of {MAX_HEADER_BYTES:,} bytes"
                )
            if 8 + length > actual:
                raise _damaged(path, f"is truncated: its {actual:,} bytes end inside the header")
            file.seek(8)
            entries = json.loads(file.read(length))
        metadata = entries.pop("__metadata__", None) or {}
        tensors = {name: _entry(path.name, entry, 8 + length) for name, entry in entries.items()}
    except OSError as error:
        raise _damaged(path, f"cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _damaged(path, "has a damaged safetensors header") from None
    expected = 8 + length
    for info in sorted(tensors.values(), key=lambda info: (info.offset, info.size)):
        if info.offset != expected:
            raise _damaged(path, "has a damaged safetensors header: its tensors overlap or leave gaps")
        expected += info.size
    if expected != actual:
        state = "is truncated" if actual < expected else "has bytes after its last tensor"
        raise _damaged(path, f"{state}: its header describes {expected:,} bytes and it has {actual:,}")
    return Header(tensors, metadata)


def _entry(file: str, entry: dict[str, Any], data_start: int) -> TensorInfo:
    (begin, end), shape, dtype = entry["data_offsets"], tuple(entry["shape"]), str(entry["dtype"])
    if not all(type(number) is int and number >= 0 for number in (begin, end - begin, *shape)):
        raise ValueError("a size or an offset is not a whole number")
    if dtype in NUMPY_TYPES and math.prod(shape) * np.dtype(NUMPY_TYPES[dtype]).itemsize != end - begin:
        raise ValueError("the shape does not fill the offsets")
    return TensorInfo(file, dtype, shape, data_start + begin, end - begin)


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The values from a tensor's first to its last."""
    if not strides or 0 in shape:
        return math.prod(shape)
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def view_tensor(folder: Path, info: TensorInfo) -> Array:
    """A read-only view of the file. Its pages leave the process when the array is dropped."""
    if info.dtype not in NUMPY_TYPES:  # GGUF's blocks and FP8: rows of bytes
        info = replace(info, dtype="U8", shape=(*info.shape[:-1], info.size // math.prod(info.shape[:-1])))
    kind, whole = np.dtype(NUMPY_TYPES[info.dtype]), _mapped(folder / info.file)
    view: Array = np.ndarray(info.shape, kind, whole, info.offset, [kind.itemsize * n for n in info.strides] or None)
    if view.size:
        skip, length = info.offset % mmap.PAGESIZE, span(info.shape, info.strides) * kind.itemsize
        weakref.finalize(view, whole.madvise, mmap.MADV_DONTNEED, info.offset - skip, skip + length)
    return view


def _mapped(path: Path) -> mmap.mmap:
    """A mapping holds a file descriptor, so the tensors of a file share one."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        found = _MAPPED.get(key := (status.st_dev, status.st_ino, status.st_size))
        if found is None:
            found = _MAPPED[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return found


def map_tensor(folder: Path, info: TensorInfo) -> Array:
    """As `view_tensor`, but a copy where the file's values are unaligned or out of order."""
    return np.require(view_tensor(folder, info), requirements=("C", "A"))


class RowReader:
    """A matrix in a file, read a slice of rows at a time. Any thread may read."""

    def __init__(self, folder: Path, info: TensorInfo, cache: bool) -> None:
        self.shape, self.dtype = info.shape, np.dtype(NUMPY_TYPES[info.dtype])
        self._path, self._offset, self._cache = folder / info.file, info.offset, cache

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = self.shape[1] * self.dtype.itemsize
        data = np.empty((stop - start) * row_bytes, np.uint8)
        with self._path.open("rb", buffering=0) as file:
            if read_into(file.fileno(), data, self._offset + start * row_bytes, self._cache) != len(data):
                raise _damaged(self._path, "was cut short during the run")
        return data.view(self.dtype).reshape(-1, self.shape[1])


def map_file(path: Path) -> dict[str, Array]:
    return {name: map_tensor(path.parent, info) for name, info in read_header(path).tensors.items()}


def decode_blocks(rows: Array, dtype: str) -> Array:
    """Rows of one of GGUF's block types, in float32."""
    from gguf import GGMLQuantizationType, dequantize

    with np.errstate(all="ignore"):  # a NaN is refused by name later
        return dequantize(np.ascontiguousarray(rows), GGMLQuantizationType[dtype])


def to_float32(array: Array) -> Array:
    """A new, writable float32 array."""
    if array.dtype == np.uint16:
        return np.left_shift(array, 16, dtype=np.uint32, order="C").view(np.float32)
    return array.astype(np.float32, order="C")


def to_bfloat16(values: Array) -> Array:
    """From float32, to the nearest."""
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)


def to_type(values: Array, dtype: str) -> Array:
    """From float32 to the nearest bfloat16, float16 or float32."""
    with np.errstate(over="ignore"):
        return to_bfloat16(np.ascontiguousarray(values)) if dtype == "bfloat16" else values.astype(dtype)


def narrowed(values: Array, dtype: str) -> Array:
    """As that type holds them, in float32."""
    return to_float32(to_type(values, dtype))
