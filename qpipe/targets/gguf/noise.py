"""The rounding of a matrix's inputs in llama.cpp's kernels, from which the fidelity gate takes its limits."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from qpipe.model.info import Linear
from qpipe.model.stream import Hooks

TIPPED = ", and {:.2g} once the same rounding tips its routers' near ties"
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DRAWS = 12


def _rounded(kind: str, inputs: Tensor) -> Tensor:
    if kind in _FLOATS:
        return inputs.to(_FLOATS[kind]).float()
    groups = inputs.unflatten(-1, (-1, 256 if GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0] == 256 else 32))
    steps = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((groups / steps).round() * steps).flatten(-2)


@dataclass(frozen=True)
class Rounding:
    kinds: dict[str, str]  # the file's type for each of the language model's layers
    draw: int = 0  # after the first, the errors keep their sizes and get other signs: two draws in a row, opposite ones

    def of(self, kind: str, inputs: Tensor) -> Tensor:
        """`kind` is the matrix's type."""
        rounded = _rounded(kind, inputs)
        if not self.draw:
            return rounded
        seeded = torch.Generator().manual_seed((self.draw + 1) // 2)
        signs = (2 * torch.randint(2, inputs.shape[-1:], generator=seeded) - 1) * (-1) ** self.draw
        return inputs + (rounded - inputs) * signs

    @property
    def hooks(self) -> Hooks:
        def of_layers(linears: list[Linear], inputs: Tensor) -> Tensor:
            return self.of(self.kinds[linears[0].name], inputs)

        return Hooks(of_layers)

    def with_other_ties(self, distance: Callable[["Rounding"], float], limit: float) -> float | None:
        """The distance to the first draw that is within the limit, if any is.

        One near tie of a router, early in a text, can move every later token. If llama.cpp's rounding has tipped it,
        the same rounding tips it in some draws, and llama.cpp is close to those. A fault is far from them all.
        """
        distances = (distance(replace(self, draw=draw)) for draw in range(_DRAWS + 1))
        return next((own for own in distances if own <= limit), None)
