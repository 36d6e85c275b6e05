"""The model's own class on a prompt with an image."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from PIL import Image
from torch import Tensor

from qpipe.checkpoint.processor import load_image_processor
from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.model.network import Matmul
from qpipe.model.opening import open_model
from qpipe.model.stream import StreamedPass, Weights
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets.gguf.noise import Rounding
from qpipe.targets.gguf.vision.base import Departure, Projector
from qpipe.targets.gguf.vision.towers import WHOLE_IMAGE
from qpipe.targets.image_prompt import model_inputs, placeholders_of


class _Rounding(StreamedPass):
    """The hooks see only the language model's layers."""

    def __init__(self, weights: Weights, rounding: Rounding, kinds: dict[str, str]) -> None:
        super().__init__(weights, rounding.hooks)
        self._rounding, self._kinds = rounding, kinds

    def matmul(self, call: Matmul) -> Tensor:
        if kind := self._kinds.get(self.model.placement(call.parameter).stored[0]):
            call.inputs = self._rounding.of(kind, call.inputs)
        return super().matmul(call)


class ImageReference:
    """`kinds` has the file's type for each of the vision part's tensors."""

    def __init__(
        self, model: QuantizedModel, projector: Projector, kinds: dict[str, str], picture: Image.Image
    ) -> None:
        self._model, self._projector, self._kinds = model, projector, kinds
        self._network = open_model(model.source)  # of its own: some classes remember an image's positions
        self._config = self._network.module.config
        self._pixels = self._prepared(picture)

    @property
    def image_token(self) -> int:
        return self._config.image_token_id

    @property
    def placeholders(self) -> list[int]:
        return [own for own in placeholders_of(self._config) if own < self._model.info.vocab_size]

    def _prepared(self, picture: Image.Image) -> Json:
        """By the source's own processor, at the size that it has."""
        if not self._projector.runs_processor:
            colours = {key: torch.tensor(own) for key, own in self._projector.normalization().items()}
            pixels = (torch.tensor(np.asarray(picture)) / 255 - colours["image_mean"]) / colours["image_std"]
            return {"pixel_values": pixels.permute(2, 0, 1)[None]}
        processor = load_image_processor(self._model.source.side_files)
        settings: Json = {
            "do_resize": False,
            "do_center_crop": False,
            "do_image_splitting": False,
            "max_soft_tokens": 280,
        }
        images, side = [picture], picture.height
        if tiles := self._projector.probe().tiles:
            images = [picture.crop((at * side, 0, (at + 1) * side, side)) for at in range(tiles)]
            images.append(picture.resize((side, side)))
            settings["max_image_size"] = {"longest_edge": side}
        known = {key: value for key, value in settings.items() if hasattr(processor, key)}
        return model_inputs(processor(images, return_tensors="pt", **known))

    def floats(self, name: str, rows: Array | slice) -> Array:
        values = self._model.floats(name, rows)
        if self._kinds.get(name) != "Q8_0":
            return values
        return quants.dequantize(quants.quantize(values, GGMLQuantizationType.Q8_0), GGMLQuantizationType.Q8_0)

    def source(self, tokens: list[int], count: int, departures: tuple[Departure, ...]) -> Array:
        """The logits at the last `count` tokens."""
        return self._logits(StreamedPass(Weights(self._network, self._model.source.floats)), tokens, count, departures)

    def dequantized(
        self, tokens: list[int], count: int, departures: tuple[Departure, ...], rounding: Rounding | None = None
    ) -> Array:
        """With `rounding`, every matrix's inputs are rounded."""
        weights = Weights(self._network, self.floats)
        own = _Rounding(weights, rounding, self._kinds) if rounding else StreamedPass(weights)
        return self._logits(own, tokens, count, departures)

    @torch.no_grad()
    def _logits(self, own: StreamedPass, tokens: list[int], count: int, departures: tuple[Departure, ...]) -> Array:
        if Departure.NO_MARKER in set(self._projector.departures) - set(departures):
            at, tokenizer = tokens.index(self.image_token), load_tokenizer(self._model.source.side_files)
            tokens = [*tokens[:at], tokenizer.convert_tokens_to_ids(WHOLE_IMAGE), *tokens[at:]]
        ids, inputs = torch.tensor([tokens]), dict(self._pixels)
        if self._projector.token_types:
            inputs[self._projector.token_types] = (ids == self.image_token).long()
        if Departure.SEES_AHEAD in departures:
            inputs["attention_mask"] = _masks(ids[0] == self.image_token, self._config.text_config.sliding_window)
        with ExitStack() as hooks:
            for name, hook in (_HOOKS[own] for own in departures if own in _HOOKS):
                hooks.enter_context(self._network.module.get_submodule(name).register_forward_hook(hook))
            return own.forward(ids, logits_to_keep=count, **inputs)[0].numpy()


def _masks(is_image: Tensor, window: int) -> dict[str, Tensor]:
    back = torch.arange(len(is_image))[:, None] - torch.arange(len(is_image))
    whole = (back >= 0) | (is_image[:, None] & is_image)
    seen = {"full_attention": whole, "sliding_attention": whole & (back < window)}
    return {kind: torch.where(own, 0.0, -torch.inf)[None, None] for kind, own in seen.items()}


def _class_token_last(embeddings: Any, _: Any, outputs: Tensor) -> Tensor:
    positions = embeddings.position_embedding(torch.arange(outputs.shape[1]))
    return (outputs - positions).roll(-1, 1) + positions


def _positions_early(embeddings: Any, _: Any, outputs: Tensor) -> Tensor:
    positions = embeddings.position_embeddings[0]
    return outputs - positions + positions.roll(1, 0)


def _norm_last(embedder: Any, _: Any, outputs: Tensor) -> Tensor:
    """The norm has no weights and the projection no bias, so the class's own norm before it changes nothing."""
    return embedder.embedding_pre_projection_norm(outputs)


def _by_columns(_: Any, __: Any, outputs: Tensor) -> Tensor:
    return outputs.unflatten(1, (math.isqrt(outputs.shape[1]), -1)).transpose(1, 2).flatten(1, 2)


_HOOKS = {  # on the outputs of a module of the class
    Departure.CLASS_TOKEN_LAST: ("model.vision_tower.embeddings", _class_token_last),
    Departure.POSITIONS_EARLY: ("model.vision_tower.embeddings", _positions_early),
    Departure.NORM_LAST: ("model.embed_vision", _norm_last),
    Departure.BY_COLUMNS: ("vision_model.vision_adapter", _by_columns),
}
