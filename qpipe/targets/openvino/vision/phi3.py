"""Phi-3-vision's image embedding, from transformers' CLIP: the model itself has no class there."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import CLIPVisionConfig, CLIPVisionModel

from qpipe.model.classes import without_weights
from qpipe.model.compat import Placement
from qpipe.model.opening import CPU
from qpipe.model.source import SourceModel
from qpipe.model.stream import StreamedModel
from qpipe.model.tracing import Input, Program
from qpipe.targets.openvino.vision import phi3_layout as layout
from qpipe.targets.openvino.vision.phi3_layout import MERGED, SIDE, WIDTH, Sizes

_SQUARES = SIDE // layout.PATCH // 2  # along a crop's side
_FEATURES = ("last_hidden_state",)


class ImageEmbedding(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        config = CLIPVisionConfig(
            hidden_size=WIDTH,
            intermediate_size=sizes.inner,
            num_hidden_layers=sizes.depth,
            num_attention_heads=layout.HEADS,
            image_size=SIDE,
            patch_size=layout.PATCH,
            hidden_act="quick_gelu",
        )
        self.clip = CLIPVisionModel(config)
        self.clip.post_layernorm = nn.Identity()  # it is for the class token alone
        self.img_projection = nn.Sequential(
            nn.Linear(MERGED, sizes.hidden), nn.GELU(), nn.Linear(sizes.hidden, sizes.hidden)
        )
        self.sub_GN, self.glb_GN = (nn.Parameter(torch.empty(layout.SEPARATORS[own])) for own in ("sub_GN", "glb_GN"))

    def patches(self, crops: Tensor) -> Tensor:
        """[crops, 3, side, side] -> [crops, patches, width]"""
        return self.clip(crops).last_hidden_state[:, 1:]

    def forward(self, crops: Tensor, columns: int) -> Tensor:
        """The whole view and then the crops, row by row -> [tokens, hidden]. In a build, GenAI does this joining."""
        patches = self.patches(crops)
        joined = [self._rows(patches[1:], columns), self.glb_GN.clone()[0], self._rows(patches[:1], 1)]
        return self.img_projection(torch.cat(joined))

    @staticmethod
    def count(columns: int) -> int:
        """The tokens of a square picture."""
        return sum(side * (side + 1) for side in (columns * _SQUARES, _SQUARES)) + 1

    def _rows(self, patches: Tensor, columns: int) -> Tensor:
        grid = patches.reshape(-1, columns, _SQUARES, 2, _SQUARES, 2, WIDTH)
        squares = grid.permute(0, 2, 1, 4, 3, 5, 6).reshape(-1, columns * _SQUARES, MERGED)
        return torch.cat([squares, self.sub_GN.clone()[0].expand(len(squares), 1, MERGED)], 1).flatten(0, 1)


class _Headless(StreamedModel):
    head: Any = None


def open_embedding(source: SourceModel) -> StreamedModel:
    with without_weights():
        module = ImageEmbedding(layout.sizes_of(source.info))
    stored = {
        name: layout.CLIP + name.removeprefix("clip.") if name.startswith("clip.") else layout.PREFIX + name
        for name, _ in module.named_parameters()
    }
    placements = {name: Placement([own], whole=True) for name, own in stored.items()}
    views = {own: source.tensor_map.used[own] for own in stored.values()}
    return _Headless(module, source, placements, views, "Phi-3-vision's image embedding", CPU)


PROGRAMS = {
    "vision_embeddings": Program(ImageEmbedding.patches, {"pixel_values": Input((2, 3, SIDE, SIDE), (0,))}, _FEATURES),
    "vision_projection": Program(
        lambda own, given: own.img_projection(given), {"input": Input((2, 5, MERGED), (0, 1))}, _FEATURES
    ),
}
