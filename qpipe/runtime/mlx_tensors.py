"""An MLX checkpoint's tensors in the shapes that transformers' classes take."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qpipe.checkpoint import mlx
from qpipe.checkpoint.packed_layers import StoredLayer, reader_of
from qpipe.support.files import Json


def for_class(model: Any, tensors: dict[str, Tensor], settings: Json) -> dict[str, Tensor]:
    """Experts come one by one, and an embedding is widened."""
    found = {name: own for name, own in tensors.items() if not mlx.is_stack(name)}
    for name in filter(mlx.is_stack, tensors):
        found |= {mlx.expert_name(name, number): own for number, own in enumerate(tensors[name])}
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and f"{name}.scales" in found:
            parts = {key: found.pop(f"{name}.{key}") for key in mlx.PARTS if f"{name}.{key}" in found}
            weight = reader_of(settings)(StoredLayer(name, parts, *module.weight.shape), settings)
            found[f"{name}.weight"] = torch.from_numpy(weight.rows(np.arange(len(module.weight))))
    return found
