"""Importance matrices in llama.cpp's formats: for each weight, the mean square of each of its inputs."""

import io
import math
import struct
from pathlib import Path

import numpy as np

from qpipe.checkpoint.gguf.header import read_gguf
from qpipe.checkpoint.tensors import Array, map_tensor
from qpipe.errors import refusal, some_of
from qpipe.model.info import ModelInfo
from qpipe.solver.store import QuantizedModel
from qpipe.targets.gguf.blueprint import Entry
from qpipe.targets.gguf.layout import blueprint_of

IMATRIX_FILE = "imatrix.gguf"
MAX_BYTES = 2**32
_MAKE_ONE = "make one for this model with llama-imatrix, or remove quant.imatrix to calibrate here."


def _read(path: Path) -> dict[str, Array]:
    """By the weight's name in a GGUF file: [experts or 1, inputs]. An expert that had no token has zeros."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            return _read_legacy(path)
        tensors = read_gguf(file, path.name, str(path)).tensors
    found = {}
    for name in (name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")):
        counts = map_tensor(path.parent, tensors[f"{name}.counts"]).reshape(-1, 1)
        found[name] = map_tensor(path.parent, tensors[f"{name}.in_sum2"]).reshape(len(counts), -1) / np.maximum(
            counts, 1
        )
    return found


def _read_legacy(path: Path) -> dict[str, Array]:
    file, found = io.BytesIO(path.read_bytes() if path.stat().st_size <= MAX_BYTES else b""), {}

    def number() -> int:
        return struct.unpack("<I", file.read(4))[0]

    for _ in range(number()):
        name, calls, count = file.read(number()).decode(), number(), number()
        found[name] = np.frombuffer(file.read(4 * count), "<f4", count)[None] / max(calls, 1)
    return found


def _matrices(info: ModelInfo) -> list[Entry]:
    return [entry for entry in blueprint_of(info).entries if not (entry.is_float32 or entry.is_spare)]


def read_imatrix(path: Path, info: ModelInfo, needed: set[str]) -> dict[str, Array]:
    """By module name. It must cover the blocks' matrices that are in `needed`."""
    try:
        stored = _read(path)
    except OSError as error:
        raise refusal(f"quant.imatrix={path} cannot be read: {error.strerror}.", "check the path.") from None
    except (KeyError, ValueError, struct.error):
        raise refusal(f"{path} is not an importance matrix, or is damaged.", _MAKE_ONE) from None
    found, unfit = dict[str, Array](), []
    for entry in _matrices(info):
        if needed.isdisjoint(entry.layers):
            continue
        values, inputs, name = stored.get(entry.name), entry.shape[-1], entry.name.removesuffix(".weight")
        count = inputs * math.prod(entry.shape[:-2])  # for each expert, or each head
        if values is None:
            unfit += [f"{name} is absent"] if name.startswith("blk.") else []
        elif values.size != count or not (np.isfinite(values) & (values >= 0)).all():
            unfit.append(f"{name} does not have {count} finite values")
        else:
            means = values.reshape(len(entry.layers), -1, inputs).mean(1)
            means = means if entry.columns is None else means[:, entry.columns.argsort()]
            found |= dict(zip(entry.layers, means, strict=True))
    if unfit:
        raise refusal(f"the importance matrix {path} does not cover this model: {some_of(unfit)}.", _MAKE_ONE)
    return found


def write_imatrix(model: QuantizedModel, path: Path) -> None:
    from qpipe.targets.gguf.container import small_tensor, write_gguf

    tensors, samples, length = [], 1, 1
    for entry in _matrices(model.info):
        means = [own for layer in entry.layers if (own := model.stored(f"{layer}.importance")) is not None]
        if len(means) == len(entry.layers):
            samples, length = model.layers[entry.layers[0]]["windows"]
            counts = np.full((math.prod(entry.shape[:-2]), 1), samples * length)
            ordered = np.stack(means) if entry.columns is None else np.stack(means)[:, entry.columns]
            tensors.append(small_tensor(f"{entry.name}.in_sum2", ordered * counts))
            tensors.append(small_tensor(f"{entry.name}.counts", counts))
    keys = {
        "general.type": "imatrix",
        "imatrix.datasets": ["qpipe"],
        "imatrix.chunk_count": samples,
        "imatrix.chunk_size": length,
    }
    write_gguf(path, "imatrix", keys, tensors)
