"""Samples with images. The vision part runs on each once; every later pass starts from its features."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qpipe.model.network import BlockCall
from qpipe.model.stream import StreamedPass, Weights
from qpipe.support.files import atomic, check_version

FORMAT_VERSION = 1
_PIXELS = ("pixel_", "image_patches")  # how the names of the vision part's large inputs start
_NOT_FEATURES = ("last_hidden_state", "hidden_states", "attentions")


@dataclass(frozen=True)
class ImageSample:
    tokens: Tensor  # [1, length]
    inputs: dict[str, Tensor]  # the processor's others; once it is encoded, without the pixels
    features: dict[str, Any] = field(default_factory=dict)  # the vision part's outputs: tensors, or lists of them

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """For the model's forward, beside the tokens. They are copies: two lanes can run one sample."""
        found = _copied(self.inputs, device)
        if self.features:
            from transformers.modeling_outputs import BaseModelOutputWithPooling

            found["mm_encoder_outputs"] = {"image": (outputs := BaseModelOutputWithPooling())}
            for key, value in _copied(self.features, device).items():
                outputs[key] = value
        return found


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _copied(own, device) for key, own in value.items()}
    return value.to(device, copy=True) if isinstance(value, Tensor) else [_copied(own, device) for own in value]


def image_token_of(module: Any) -> int | None:
    """None for a class that cannot be given its vision part's outputs."""
    takes_features = "mm_encoder_outputs" in inspect.signature(module.forward).parameters
    return getattr(module.config, "image_token_id", None) if takes_features else None


class _AtBlocks(BaseException):
    """Ends a pass, past any `except Exception` in the model's code."""


class _ToBlocks(StreamedPass):
    def through(self, call: BlockCall) -> Any:
        raise _AtBlocks


@torch.no_grad()
def encoded(sample: ImageSample, weights: Weights) -> ImageSample:
    """Raises whatever the model's code does, as when the features do not fit their tokens."""
    module, device = weights.model.module, weights.model.device
    encode = getattr(module.base_model, "get_image_features", None) or module.get_image_features
    taken = {key: value for key, value in sample.inputs.items() if key in inspect.signature(encode).parameters}
    with StreamedPass(weights).active():
        outputs = encode(**taken, return_dict=True)
    features = {key: value for key, value in outputs.items() if key not in _NOT_FEATURES}
    inputs = {key: value for key, value in sample.inputs.items() if not key.startswith(_PIXELS)}
    found = ImageSample(sample.tokens, _copied(inputs, device), _copied(features, device))
    with suppress(_AtBlocks):
        _ToBlocks(weights).forward(found.tokens, **found.arguments(device))
    return found


def save_samples(path: Path, samples: Sequence[ImageSample]) -> None:
    stored = [(own.tokens.clone(), own.inputs, own.features) for own in samples]
    with atomic(path) as partial, partial.open("wb") as file:  # given a path, torch would store its name
        torch.save({"format_version": FORMAT_VERSION, "samples": stored}, file)


def read_samples(path: Path) -> list[ImageSample]:
    stored = check_version(torch.load(path, weights_only=True, mmap=True), FORMAT_VERSION, path)
    return [ImageSample(*own) for own in stored["samples"]]
