"""Muse Glimmer's tower for one frame of any size. Its class turns the grid into Python's numbers; these are tensors."""

from typing import Any

import torch
from torch import Tensor

from qpipe.targets.openvino.vision.runs import OneRun

_HIDDEN = torch.finfo(torch.float16).min


def features(model: Any, pixels: Tensor, grid: Tensor) -> Tensor:
    """[patches, values], row by row, and [[1, rows, columns]] -> [tokens, hidden]"""
    whole, tower, number = model.model, model.model.vision_tower, torch.arange(pixels.shape[0])
    rows, columns, side = grid[0, 1], grid[0, 2], tower.patch_embedder.num_grid_per_side
    row, column = number // columns, number % columns
    # The class reads its table of positions for the grid with the two sides exchanged.
    (down, by_row), (across, by_column) = _taps(number // rows, columns, side), _taps(number % rows, rows, side)
    places = (down[:, :, None] * side + across[:, None]).flatten(1)
    shares = (by_row[:, :, None] * by_column[:, None]).flatten(1)
    hidden = tower.ln_pre(tower.patch_embedder(pixels, grid, interp_indices=places, interp_weights=shares))
    waves, bounds = tower.rotary_emb(hidden, torch.stack([column, row], -1) + 1), OneRun(pixels.shape[0])
    window = row // side * columns + column // side
    mask = torch.where(window[:, None] == window, 0.0, _HIDDEN)[None, None]
    for block, kind in zip(tower.layers, tower.config.layer_types, strict=True):
        added = mask if kind == "window_attention" else None
        hidden = block(hidden, cu_seqlens=bounds, position_embeddings=waves, added_mask=added)
    merge = tower.merge_size
    square, corner, in_a_row = number // merge**2, number % merge**2, columns // merge
    order = (square // in_a_row * merge + corner // merge) * columns + square % in_a_row * merge + corner % merge
    merged = tower.pixel_shuffle(tower.ln_post(hidden), grid, pixel_shuffle_index=order)
    return whole.perception_emb_norm(whole.vision_projection(whole.vision_adapter(merged)))


def _taps(index: Tensor, count: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """The two entries of a table around each of `count` places, and their shares. Outside the table are zeros."""
    place = ((index.float() + 0.5) * side / count.float() - 0.5)[:, None]
    taps = place.floor() + torch.arange(2)
    inside = taps.clamp(0, side - 1)
    return inside.long(), (1 - (place - taps).abs()) * (taps == inside)
