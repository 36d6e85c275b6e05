"""What a GGUF file of a model holds, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from qpipe.checkpoint.tensors import Array
from qpipe.support.files import Json


@dataclass(frozen=True)
class Entry:
    """A tensor of the file, and the model's tensors that it is made of."""

    name: str
    sources: tuple[str, ...]  # one, or one for each expert
    shape: tuple[int, ...]
    is_float32: bool = False  # as llama.cpp takes vectors, routers, positions and convolutions
    rows: Array | None = None  # of a source, in the file's order; None: all, as they are
    columns: Array | None = None  # likewise. They move in runs of a multiple of 32
    change: Callable[[Array], Array] | None = None  # of a float32 tensor's values, once its rows are in order
    gains: Array | None = None  # of a matrix: what multiplies each of the source's rows
    is_spare: bool = False  # llama.cpp loads it and never uses it

    @property
    def layers(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self.sources]


@dataclass(frozen=True)
class Blueprint:
    architecture: str
    keys: Json  # without the architecture's name before them
    entries: list[Entry]
    tensors: dict[str, Array] = field(default_factory=dict)  # small ones that the config gives
    changes: Json = field(default_factory=dict)  # to the config, under which the class computes what llama.cpp does
