"""Prompts in GenAI's VLMPipeline. The answer to one with an image is scored by the model's own class."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from qpipe.checkpoint.processor import load_image_processor
from qpipe.checkpoint.tensors import Array
from qpipe.evaluate.scores import divergence, log_probabilities, usual_upset
from qpipe.model.opening import open_model
from qpipe.model.stream import Floats, StreamedPass, Weights
from qpipe.support.files import Json
from qpipe.support.progress import track
from qpipe.targets.image_prompt import QUESTION, draw, model_inputs, placeholders_of, prompt_with
from qpipe.targets.openvino.generation import TIE_SLACK, Answer, ask
from qpipe.targets.openvino.pipelines import EXACT, open_pipeline
from qpipe.targets.openvino.vision import MARKERS, type_of
from qpipe.targets.openvino.vision.tensors import as_written
from qpipe.targets.trial import Check, Outcome, Trial, failing_as

ANSWER_TOKENS = 24
_IMAGE = "<ov_genai_image_0>"
_TOKEN_TYPES = {"gemma3": "token_type_ids", "llava": None}


def with_image_prompt(outcome: Outcome, trial: Trial, modes: tuple[str, ...], float_vision: bool) -> Outcome:
    checks, facts, kl = list(outcome.checks), dict(outcome.facts), dict[str, float]()
    noise = 0.0 if trial.emulated is None else usual_upset(trial.expected, trial.emulated)
    with failing_as("image prompt", checks, Exception):  # of GenAI, or of any class or processor
        prompt = ImagePrompt(trial, float_vision)
        for mode in track(modes, "verify: image prompt"):
            answer = prompt.answer(open_pipeline(trial.build, mode, "CPU", trial.threads, EXACT))
            checks.append(prompt.check(f"{mode} mode, image prompt", answer, noise))
        facts["image_sample"] = {"prompt": QUESTION, "text": trial.tokenizer.decode(answer.tokens)}
        kl["on an image prompt"] = prompt.kl(answer)
    return replace(
        outcome, checks=checks, facts=facts, other_kl=kl, with_tower=as_written(trial.model, float_vision).floats
    )


class ImagePrompt:
    def __init__(self, trial: Trial, float_vision: bool) -> None:
        self._trial, self._model, self._kind = trial, as_written(trial.model, float_vision), type_of(trial.model.info)
        self._network, processor = open_model(trial.model.source), load_image_processor(trial.model.source.side_files)
        self.picture, self._pixels = _settled(processor)
        self.text = prompt_with(_IMAGE, trial.tokenizer)
        with torch.no_grad(), StreamedPass(Weights(self._network, self._model.floats)).active():
            features = self._network.module.model.get_image_features(**self._pixels).pooler_output[0]
        self._prompt = trial.tokenizer(self.text.replace(_IMAGE, MARKERS[self._kind].around(len(features)))).input_ids
        self._known: dict[tuple[int, ...], Array] = {}

    def answer(self, pipeline: Any) -> Answer:
        """It ends at any placeholder."""
        placeholders, picture = placeholders_of(self._network.module.config), np.array(self.picture)
        answer = ask(pipeline, self.text, ANSWER_TOKENS, picture)
        count = next((at + 1 for at, own in enumerate(answer.tokens) if own in placeholders), ANSWER_TOKENS)
        return answer if count == ANSWER_TOKENS else ask(pipeline, self.text, count, picture)

    @torch.no_grad()
    def _logits(self, answer: Answer, floats: Floats) -> Array:
        ids, inputs = torch.tensor([self._prompt + answer.tokens[:-1]]), dict(self._pixels)
        if name := _TOKEN_TYPES.get(self._kind, "mm_token_type_ids"):
            inputs[name] = (ids == self._network.module.config.image_token_id).long()
        own = StreamedPass(Weights(self._network, floats))
        return own.forward(ids, logits_to_keep=len(answer.tokens), **inputs)[0].numpy()

    def _dequantized(self, answer: Answer) -> Array:
        if tuple(answer.tokens) not in self._known:
            self._known[tuple(answer.tokens)] = self._logits(answer, self._model.floats)
        return self._known[tuple(answer.tokens)]

    def check(self, name: str, answer: Answer, noise: float) -> Check:
        if answer.prompt_length != len(self._prompt):
            return Check(name, False, f"GenAI made {answer.prompt_length} tokens of it, not {len(self._prompt)}.")
        steps = log_probabilities(self._dequantized(answer))
        chosen = steps[np.arange(len(steps)), answer.tokens]
        misses = steps.max(-1) - chosen
        miss = max(misses.mean() if noise else misses.max(), abs(chosen.sum() - answer.score) / len(chosen))
        limit = TIE_SLACK + 2 * noise
        detail = (
            f"{len(chosen)} tokens, off the dequantized model's log probabilities by {miss:.2g} (limit {limit:.2g})"
        )
        return Check(name, bool(miss <= limit), detail)

    def kl(self, answer: Answer) -> float:
        """From the source to the dequantized model, which the checks hold the runtime to."""
        return divergence(self._logits(answer, self._model.source.floats), self._dequantized(answer))


def _settled(processor: Any) -> tuple[Image.Image, Json]:
    """A picture of the size that the processor gives any such picture, so that nothing resamples it; and its inputs."""
    found = processor([draw(448, 448)], return_tensors="pt")
    if "image_grid_thw" in found:
        height, width = (found["image_grid_thw"][0, 1:] * processor.patch_size).tolist()
    elif "image_position_ids" in found:
        width, height = ((found["image_position_ids"][0].amax(0) + 1) * processor.patch_size).tolist()
    else:
        height, width = found["pixel_values"].shape[-2:]
    picture = draw(width, height)
    return picture, model_inputs(processor([picture], return_tensors="pt"))
