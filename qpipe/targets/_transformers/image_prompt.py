"""A row with a drawn picture, prepared from the build's own files, against the dequantized model on the source's."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qpipe.checkpoint.tensors import Array
from qpipe.evaluate.images import answer_length, answer_logits
from qpipe.evaluate.reference import opened
from qpipe.model.images import ImageSample, image_token_of
from qpipe.solver.calibration.drawn import drawn_rows
from qpipe.solver.calibration.image_samples import Preparer
from qpipe.targets.trial import Trial

_ANSWER_TOKENS = 64


class ImagePrompt:
    """Making one raises whatever the source's processor and class do."""

    def __init__(self, trial: Trial) -> None:
        self._build, self._network = trial.build, opened(trial.model.source)
        self.expected = answer_logits(self._network, trial.model.floats, self._prepared(trial.model.source.side_files))

    def _prepared(self, folder: Path) -> ImageSample:
        return Preparer(self._network, folder, _ANSWER_TOKENS, is_drawn=True).sample(next(drawn_rows("scoring", 1)))

    @cached_property
    def _built(self) -> ImageSample:
        return self._prepared(self._build)

    def _inputs(self, model: Any) -> dict[str, torch.Tensor]:
        inputs = self._built.arguments(model.device) | {"input_ids": self._built.tokens.to(model.device)}
        return {key: own.to(model.dtype) if own.is_floating_point() else own for key, own in inputs.items()}

    @torch.no_grad()
    def logits_in(self, model: Any) -> Array:
        count = answer_length(self._built, image_token_of(self._network.module))
        return model(**self._inputs(model), use_cache=False, logits_to_keep=count).logits[0].float().cpu().numpy()

    def generate_in(self, model: Any) -> None:
        """`generate` runs the vision part before the model's first forward, which is when some loaders unpack it."""
        inputs = self._inputs(model)
        model.generate(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), max_new_tokens=2, do_sample=False)
