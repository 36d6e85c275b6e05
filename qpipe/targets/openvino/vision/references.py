"""What a model makes of a prompt with a picture, in torch."""

from typing import Any

import torch

from qpipe.checkpoint.tensors import Array
from qpipe.model.opening import class_config, open_class, open_model
from qpipe.model.source import SourceModel
from qpipe.model.stream import Floats, StreamedPass, Weights
from qpipe.targets.image_prompt import placeholders_of
from qpipe.targets.openvino.vision import MARKERS, type_of
from qpipe.targets.openvino.vision.phi3 import open_embedding
from qpipe.targets.openvino.vision.pictures import prepared

IMAGE = "<ov_genai_image_0>"
_TOKEN_TYPES = {"gemma3": "token_type_ids", "llava": None, "muse_glimmer": None}


class ByClass:
    """`text` has `IMAGE` once, and `length` is the count of its tokens."""

    @torch.no_grad()
    def __init__(self, source: SourceModel, text: str, tokenizer: Any) -> None:
        self._network, self._kind = open_model(source), type_of(source.info)
        self.picture, self._pixels = prepared(source)
        with StreamedPass(Weights(self._network, source.floats)).active():
            features = self._network.module.model.get_image_features(**self._pixels).pooler_output[0]
        self._prompt = tokenizer(text.replace(IMAGE, MARKERS[self._kind].around(len(features)))).input_ids
        self.length, self.placeholders = len(self._prompt), placeholders_of(self._network.module.config)

    @torch.no_grad()
    def logits(self, answer: list[int], floats: Floats) -> Array:
        """For each of the answer's tokens."""
        ids, inputs = torch.tensor([self._prompt + answer[:-1]]), dict(self._pixels)
        if name := _TOKEN_TYPES.get(self._kind, "mm_token_type_ids"):
            inputs[name] = (ids == self._network.module.config.image_token_id).long()
        own = StreamedPass(Weights(self._network, floats))
        return own.forward(ids, logits_to_keep=len(answer), **inputs)[0].numpy()


class Phi3Vision:
    """The same. The texts on each side of the picture are tokenized apart, each with its own BOS."""

    def __init__(self, source: SourceModel, text: str, tokenizer: Any) -> None:
        self._language, self._embedding = open_class(source, class_config(source)), open_embedding(source)
        self.picture, self._pixels = prepared(source)
        before, after = text.split(IMAGE)
        self._before: list[int] = tokenizer(before).input_ids if before else []
        self._after: list[int] = tokenizer(MARKERS[type_of(source.info)].after + after).input_ids
        self.length = len(self._before) + self._embedding.module.count(self._pixels["columns"]) + len(self._after)
        self.placeholders: list[int] = []

    @torch.no_grad()
    def logits(self, answer: list[int], floats: Floats) -> Array:
        with StreamedPass(Weights(self._embedding, floats)).active():
            features = self._embedding.module(**self._pixels)
        model, at = self._language.module, len(self._before)
        with StreamedPass(Weights(self._language, floats)).active():
            words = model.get_input_embeddings()(torch.tensor(self._before + self._after + answer[:-1]))
            tokens = torch.cat([words[:at], features, words[at:]])[None]
            return model(inputs_embeds=tokens, use_cache=False, logits_to_keep=len(answer)).logits[0].numpy()
