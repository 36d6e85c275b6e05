"""Rows of a quantized checkpoint's weight, in float32."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qpipe.checkpoint import minifloats
from qpipe.checkpoint.tensors import Array, Encoding, TensorInfo, to_float32, view_tensor
from qpipe.support.files import Json

if TYPE_CHECKING:
    from qpipe.checkpoint.packed_weights import GroupedWeight

_CODES = {"F8_E4M3": minifloats.E4M3, "F8_E5M2": minifloats.E5M2, "I8": np.arange(256).astype(np.int8).astype("f4")}
_SCALES = {"F8_E4M3": minifloats.E4M3, "F8_E8M0": minifloats.E8M0, "U8": minifloats.E8M0}


class Widener:
    """`settings` is the checkpoint's quantization_config. Any thread may call it."""

    def __init__(self, folder: Path, settings: Json) -> None:
        self._folder, self._settings, self._lock = folder, settings, threading.Lock()
        self._unpacked: tuple[str, GroupedWeight] | None = None  # the last one: a matrix is read in many slices

    def rows(self, name: str, info: TensorInfo, expert: int | None, rows: Array) -> Array:
        """Of the matrix as [outputs, inputs]."""
        assert info.encoding
        if info.encoding.block:
            return self._scaled(info.dtype, info.encoding, expert, rows)
        values = self._words(name, info, info.encoding).rows(rows)
        divisors = info.encoding.parts.get("input_divisors")
        return values if divisors is None else values / to_float32(view_tensor(self._folder, divisors))

    def _scaled(self, kind: str, encoding: Encoding, expert: int | None, rows: Array) -> Array:
        def part(key: str, tables: dict[str, Array]) -> Array:
            info = encoding.parts[key]
            stored = view_tensor(self._folder, info)[... if expert is None else expert]
            stored = np.reshape(stored, (*np.shape(stored), 1, 1)[:2])[rows // (1 if key == "codes" else height)]
            return tables[info.dtype][stored] if info.dtype in tables else to_float32(stored)

        def spread(by_block: Array) -> Array:
            return by_block if by_block.shape[1] == 1 else by_block.repeat(width, 1)[:, : values.shape[1]]

        height, width = encoding.block
        values = part("codes", dict.fromkeys(("U8", "I8"), minifloats.E2M1_PAIRS) if kind == "FP4" else _CODES).reshape(
            len(rows), -1
        )
        if "zeros" in encoding.parts:
            values -= spread(part("zeros", _CODES))
        scales = part("scales", _SCALES)
        if "divisor" in encoding.parts:
            scales /= to_float32(view_tensor(self._folder, encoding.parts["divisor"])).reshape(())
        with np.errstate(all="ignore"):  # a NaN is refused by name later
            values *= spread(scales)
        return values

    def _words(self, name: str, info: TensorInfo, encoding: Encoding) -> "GroupedWeight":
        import torch

        from qpipe.checkpoint.packed_layers import StoredLayer, reader_of
        from qpipe.checkpoint.packed_weights import GroupedWeight

        def tensor(part: TensorInfo) -> torch.Tensor:
            stored = view_tensor(self._folder, part)
            return torch.tensor(stored if part.dtype[0] in "IU" else to_float32(stored))

        with self._lock:
            if not self._unpacked or self._unpacked[0] != name:
                outputs, inputs = info.shape[::-1] if encoding.transposed else info.shape
                tensors = {key: tensor(part) for key, part in encoding.parts.items()}
                layer = StoredLayer(name.removesuffix(".weight"), tensors, outputs, inputs)
                weight = reader_of(self._settings, any_form=True)(layer, self._settings)
                assert isinstance(weight, GroupedWeight)
                self._unpacked = name, weight
            return self._unpacked[1]
