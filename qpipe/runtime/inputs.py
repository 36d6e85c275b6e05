"""A layer's inputs as a runtime rounds them, in float32."""

import torch
from torch import Tensor

FP8_GROUP, FP4_GROUP = 128, 16


def rounded(values: Tensor, dtype: torch.dtype, scale: Tensor | float | None, group: int = 0) -> Tensor:
    """As int8 or E4M3 holds them. Without a scale, the amax of each row, or of each group, is the largest code."""
    if group:
        return rounded(values.unflatten(-1, (-1, group)), dtype, None).flatten(-2)
    lowest, highest = (-128, 127) if dtype == torch.int8 else (-448, 448)
    values = values.float()
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / highest if scale is None else scale
    steps = (values / scale).clamp(lowest, highest)
    return (steps.round() if dtype == torch.int8 else steps.to(dtype).float()) * scale


def as_nvfp4(values: Tensor, global_scale: Tensor | float) -> Tensor:
    """Each group's amax is the largest code, as near as an E4M3 scale under the global one allows."""
    groups = values.float().unflatten(-1, (-1, FP4_GROUP))
    scales = rounded(groups.abs().amax(-1, keepdim=True) / 6, torch.float8_e4m3fn, global_scale)
    levels = (groups / scales.clamp(min=1e-30)).clamp(-6, 6)
    steps = torch.where(levels.abs() < 2, 0.5, torch.where(levels.abs() < 4, 1.0, 2.0))
    return ((levels / steps).round() * steps * scales).flatten(-2)
