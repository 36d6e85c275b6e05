"""The quantize stage's output: one safetensors file a part, holding only what differs from the source.

For a module M: `M.codes`, `M.scales`, `M.zeros`; `M.weight` and `M.bias` where a fold changed a float tensor;
`M.input_scale` (multiplies the inputs) and `M.input_range` (the ends of their 256 levels);
`M.importance` (the mean square of each input) where an importance matrix guided the rounding.
`ranges.py` adds a part with the amax of the activations.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qpipe.checkpoint.saving import read_facts, save_tensors
from qpipe.checkpoint.tensors import Array, TensorInfo, map_tensor, read_header, to_float32
from qpipe.errors import Refusal, refusal
from qpipe.formats import Format, Quantized, format_of
from qpipe.model.info import Linear
from qpipe.model.mapped.spec import ModelSpec
from qpipe.model.source import SourceModel
from qpipe.support.files import Json

ACTIVATION_LEVELS = 256
_ENDS = ("embedding", "head")  # parts; nothing is folded between them and a block


def too_large(module: Linear) -> Refusal:
    cause = f"{module.weight} has values too large for FP16 scales."
    return refusal(cause, f"keep it float with quant.ignored=[{module.name}].")


@dataclass
class Part:
    """The results for the embedding, one block, or the head."""

    tensors: dict[str, Array] = field(default_factory=dict)
    layers: dict[str, Json] = field(default_factory=dict)

    def add(self, module: Linear, weight: Quantized, error: float, **facts: Any) -> None:
        if not np.isfinite(weight.scales).all():
            raise too_large(module)
        self.tensors |= {f"{module.name}.codes": weight.codes, f"{module.name}.scales": weight.scales}
        if weight.zeros is not None:
            self.tensors[f"{module.name}.zeros"] = weight.zeros
        self.layers[module.name] = {"grid": weight.format.record(), "error": float(f"{error:.4g}"), **facts}


class PartWriter:
    """Saves parts whole and in order. A part is written, and `saved` told of it, while the next one is computed."""

    def __init__(self, folder: Path, saved: Callable[[Path], None] = lambda _: None) -> None:
        self.folder, self.saved, self._writer = folder, saved, ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process only reads the folder."""
        return PartWriter, (self.folder,)

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.safetensors").exists()

    def save(self, name: str, part: Part) -> None:
        self.wait()
        self._pending = self._writer.submit(self._write, self.folder / f"{name}.safetensors", part)

    def wait(self) -> None:
        """Until the last part is in its file."""
        if self._pending:
            self._pending.result()

    def _write(self, path: Path, part: Part) -> None:
        save_tensors(path, part.tensors, {"layers": part.layers})
        self.saved(path)


def _part_files(folder: Path, float_ends: bool) -> list[Path]:
    return [path for path in sorted(folder.glob("*.safetensors")) if not (float_ends and path.stem in _ENDS)]


def read_layers(folder: Path, float_ends: bool = False) -> dict[str, Json]:
    """Each quantized layer's format and error."""
    return {
        name: facts for path in _part_files(folder, float_ends) for name, facts in read_facts(path)["layers"].items()
    }


class QuantizedModel:
    """The stored parts laid over the source model. `float_ends` leaves the embedding and the head as the source's."""

    def __init__(self, source: SourceModel, folder: Path, float_ends: bool = False) -> None:
        self.source, self.info, self._folder = source, source.info, folder
        self.layers = read_layers(folder, float_ends)
        self._tensors: dict[str, TensorInfo] = {}
        for path in _part_files(folder, float_ends):
            self._tensors |= read_header(path).tensors

    @property
    def spec(self) -> ModelSpec:
        return self.source.spec

    @property
    def quantizes_activations(self) -> bool:
        return any(name.endswith(".input_range") for name in self._tensors)

    @property
    def rounds_inputs(self) -> bool:
        return self.quantizes_activations or any(self.format(name).input_rounding for name in self.layers)

    def stored(self, name: str) -> Array | None:
        return map_tensor(self._folder, self._tensors[name]) if name in self._tensors else None

    def amax(self, name: str) -> float:
        """A measured one, such as `M.input` or `B.k`."""
        return float(map_tensor(self._folder, self._tensors[f"{name}_amax"])[0])

    def format(self, layer: str) -> Format:
        return format_of(self.layers[layer]["grid"])

    def quantized(self, layer: str) -> Quantized:
        codes, scales, zeros = (self.stored(f"{layer}.{kind}") for kind in ("codes", "scales", "zeros"))
        assert codes is not None and scales is not None
        return Quantized(self.format(layer), codes, scales, zeros)

    def floats(self, name: str, rows: Array | slice = slice(None)) -> Array:
        """In float32, as the model's class would hold it."""
        if (layer := name.removesuffix(".weight")) in self.layers:
            return self.quantized(layer).floats(rows)
        changed = self.stored(name)
        return self.source.floats(name, rows) if changed is None else to_float32(changed[rows])

    def tensor(self, name: str) -> Quantized | Array:
        """For a target with its own code for the model. Under a mapping, a norm's weight is the factor itself."""
        if (layer := name.removesuffix(".weight")) in self.layers:
            return self.quantized(layer)
        changed = self.stored(name)
        if self.info.spec and self.info.spec.offset_of(name):
            return self.floats(name) + np.float32(1)
        return self.source.raw(name) if changed is None else changed
