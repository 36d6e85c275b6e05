"""The float weights that a peer's packed 4-bit symmetric checkpoint stands for."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor


def _nibbles(words: Tensor) -> Tensor:
    return ((words[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(-2)


def _weights(words: Tensor, scales: Tensor) -> Tensor:
    levels = _nibbles(words).reshape(*scales.shape, -1) - 8
    return (levels * scales.float()[..., None]).flatten(1)


def unpacked(folder: Path) -> dict[str, Tensor]:
    """Reads GPTQ's layout, which AutoRound writes, and that of compressed-tensors."""
    stored = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    floats = {name: tensor for name, tensor in stored.items() if name.endswith((".weight", ".bias"))}
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        if kind == "qweight":
            floats[f"{module}.weight"] = _weights(tensor.T, stored[f"{module}.scales"].T)
        elif kind == "weight_packed":
            floats[f"{module}.weight"] = _weights(tensor, stored[f"{module}.weight_scale"])
    return floats
