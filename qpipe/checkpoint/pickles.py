"""The tensors of a file that torch.save wrote, in the zip format or the older one, as places in that file.

Like torch's weights_only loading this calls nothing that the file names: it knows the few names that describe a tensor
and refuses any other. Unlike it, it needs no torch and reads no weight, so the plan can use it.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple

from qpipe.checkpoint.tensors import MAX_HEADER_BYTES, TensorInfo, span
from qpipe.errors import Refusal, refusal

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "BFloat16Storage": ("BF16", 2),
    "HalfStorage": ("F16", 2),
    "FloatStorage": ("F32", 4),
    "DoubleStorage": ("F64", 8),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "ShortStorage": ("I16", 2),
    "CharStorage": ("I8", 1),
    "ByteStorage": ("U8", 1),
    "BoolStorage": ("BOOL", 1),
}


class _Storage(NamedTuple):
    key: str
    dtype: str
    width: int
    values: int


class _Tensor(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, label: str) -> None:
        super().__init__(file)
        self._label, self.storages = label, dict[str, _Storage]()

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, start, shape, strides, *_: _Tensor(storage, start, tuple(shape), tuple(strides))
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
        cause = f"{self._label} is a pickle that holds more than weights: it names {module}.{name}, which is not run."
        raise refusal(cause, "use the model's safetensors release, or have its author save a plain state dict.")

    def persistent_load(self, saved: Any) -> _Storage:
        _, (dtype, width), key, _, values, *view = saved
        if any(view):
            raise ValueError("a view of a storage")
        return self.storages.setdefault(key, _Storage(key, dtype, width, values))


def read_pickle(file: BinaryIO, name: str, label: str, locate: bool = True) -> dict[str, TensorInfo]:
    """Without `locate` the offsets mean nothing, and far less of the file is read."""
    try:
        size, _, is_zip = file.seek(0, io.SEEK_END), file.seek(0), file.read(2) == b"PK"
        file.seek(0)
        state, starts = (_zipped if is_zip else _legacy)(file, label, locate)
        tensors = {key: value for key, value in state.items() if isinstance(value, _Tensor)}
        if len(tensors) < len(state) or not all(isinstance(key, str) for key in tensors):
            cause = f"{label} is not a plain state dict: it holds {next(key for key in state if key not in tensors)!r}."
            raise refusal(cause, "load it with its own code and write it again with save_pretrained().")
        return {key: _info(name, tensor, starts.get(tensor.storage.key, 0), size) for key, tensor in tensors.items()}
    except Refusal:
        raise
    except Exception:  # a damaged pickle can raise nearly anything
        raise refusal(f"{label} is truncated, or is not a file of torch.save.", "download or copy it again.") from None


def _zipped(file: BinaryIO, label: str, locate: bool) -> tuple[Any, dict[str, int]]:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if entries["data.pkl"].file_size > MAX_HEADER_BYTES:
            raise ValueError("too long a description")
        reader = _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), label)
        is_little_endian = "byteorder" not in entries or archive.read(entries["byteorder"]) == b"little"
    state, starts = reader.load(), {}
    for key, storage in reader.storages.items():
        entry = entries[f"data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED or not is_little_endian:
            cause = f"{label} is compressed or big-endian, so it cannot be streamed."
            raise refusal(cause, "load it with transformers and write it again with save_pretrained().")
        if entry.file_size < storage.values * storage.width:
            raise ValueError("too short a storage")
        if locate:
            file.seek(entry.header_offset + 26)  # the lengths of the entry's name and extra field
            starts[key] = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    return state, starts


def _legacy(file: BinaryIO, label: str, _: bool) -> tuple[Any, dict[str, int]]:
    """Five pickles, then each storage after its length."""
    readers = [_Unpickler(file, label) for _ in range(5)]
    if readers[0].load() != _LEGACY_MAGIC:
        raise ValueError("another format")
    _version, _system, state, keys = (reader.load() for reader in readers[1:])
    at, starts = file.tell(), {}
    for key in keys:
        storage = readers[3].storages[key]
        starts[key] = at + 8
        at += 8 + storage.values * storage.width
    return state, starts


def _info(file: str, tensor: _Tensor, storage_at: int, file_size: int) -> TensorInfo:
    storage, start, shape, strides = tensor
    if not all(type(number) is int and number >= 0 for number in (start, *shape, *strides)):
        raise ValueError("a size is not a whole number")
    if start + span(shape, strides) > storage.values or storage_at + storage.values * storage.width > file_size:
        raise ValueError("a tensor ends outside the file")
    in_order = strides == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    offset, size = storage_at + start * storage.width, math.prod(shape) * storage.width
    return TensorInfo(file, storage.dtype, shape, offset, size, () if in_order else strides)
