"""Reads a loaded model's quantized layers from its mapped checkpoint, whenever they are packed."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from qpipe.checkpoint.packed_layers import StoredLayer, reader_of
from qpipe.checkpoint.packed_weights import GroupedWeight, Weight, some_rows
from qpipe.support.files import Json


@dataclass(eq=False)
class Contents:
    """A checkpoint. Its tensors are views of files, and are replaced but never changed."""

    tensors: dict[str, Tensor]
    settings: Json
    round_activations: bool

    def __deepcopy__(self, _: Any) -> Self:
        return replace(self, tensors=dict(self.tensors))


@dataclass(frozen=True)
class LayerReader:
    contents: Contents
    name: str
    keys: tuple[str, ...]  # the last parts of its tensors' names
    outputs: int
    inputs: int
    transposed: bool = False
    divisors: str | None = None  # AWQ's tensor for the activation before it
    rows: slice | None = None  # of a stored layer that the class splits

    @property
    def tensor_names(self) -> list[str]:
        return [*(f"{self.name}.{key}" for key in self.keys), *([self.divisors] if self.divisors else [])]

    def __call__(self) -> Weight:
        tensors, settings = self.contents.tensors, self.contents.settings
        own = {key: tensors[f"{self.name}.{key}"] for key in self.keys}
        weight = reader_of(settings)(StoredLayer(self.name, own, self.outputs, self.inputs, self.transposed), settings)
        if not (isinstance(weight, GroupedWeight) or self.contents.round_activations):
            weight = replace(weight, rounds_inputs=False)
        if isinstance(weight, GroupedWeight) and self.divisors and not (tensors[self.divisors] == 1).all():
            weight = replace(weight, input_factors=1 / tensors[self.divisors].float())
        return weight if self.rows is None else some_rows(weight, self.rows)
