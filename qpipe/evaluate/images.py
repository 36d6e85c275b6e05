"""A build against its source on rows with images, at the tokens that follow a row's last image."""

from collections.abc import Iterable

import torch

from qpipe.checkpoint.tensors import Array
from qpipe.evaluate.scores import Scores
from qpipe.model.images import ImageSample, image_token_of
from qpipe.model.stream import Floats, StreamedModel, StreamedPass, Weights
from qpipe.support.files import Json
from qpipe.support.progress import track


def answer_length(sample: ImageSample, image_token: int | None) -> int:
    """What a model predicts inside an image was never trained."""
    return sample.tokens[0].tolist()[::-1].index(image_token)


@torch.no_grad()
def answer_logits(model: StreamedModel, floats: Floats, sample: ImageSample) -> Array:
    count, own = answer_length(sample, image_token_of(model.module)), StreamedPass(Weights(model, floats))
    return own.forward(sample.tokens, logits_to_keep=count, **sample.arguments(model.device))[0].numpy()


def score_images(
    model: StreamedModel, build: Floats, samples: Iterable[tuple[ImageSample, ImageSample]], same_tower: bool
) -> Json | None:
    """Each sample with its pixels, and with the source's features, which serve a build with the `same_tower` too."""
    scores, rows, positions = Scores(), 0, 0
    for sample, encoded in track(samples, "verify: images"):
        wanted = answer_logits(model, model.source.floats, encoded)
        found = answer_logits(model, build, encoded if same_tower else sample)
        scores.add(sample.tokens[0, -len(wanted) :].numpy(), wanted, found)
        rows, positions = rows + 1, positions + len(wanted)
    return {"rows": rows, "tokens": positions, **scores.summary()} if rows else None
