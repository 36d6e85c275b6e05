"""Prompts in GenAI's VLMPipeline. The answer to one with an image is scored in torch."""

from dataclasses import replace
from typing import Any

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.evaluate.scores import divergence, log_probabilities, usual_upset
from qpipe.support.progress import track
from qpipe.targets.image_prompt import QUESTION, prompt_with
from qpipe.targets.openvino.generation import TIE_SLACK, Answer, ask
from qpipe.targets.openvino.pipelines import EXACT, open_pipeline
from qpipe.targets.openvino.vision import type_of
from qpipe.targets.openvino.vision.phi3_layout import PHI3
from qpipe.targets.openvino.vision.references import IMAGE, ByClass, Phi3Vision
from qpipe.targets.openvino.vision.tensors import as_written
from qpipe.targets.trial import Check, Outcome, Trial, failing_as

ANSWER_TOKENS = 24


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
    written = as_written(trial.model, float_vision)
    with_tower = None if written is trial.model else written.floats
    return replace(outcome, checks=checks, facts=facts, other_kl=kl, with_tower=with_tower)


class ImagePrompt:
    def __init__(self, trial: Trial, float_vision: bool) -> None:
        self._model, self.text = as_written(trial.model, float_vision), prompt_with(IMAGE, trial.tokenizer)
        reference = Phi3Vision if type_of(trial.model.info) == PHI3 else ByClass
        self._reference = reference(trial.model.source, self.text, trial.tokenizer)
        self._known: dict[tuple[int, ...], Array] = {}

    def answer(self, pipeline: Any) -> Answer:
        """It ends at any placeholder."""
        placeholders, picture = self._reference.placeholders, np.array(self._reference.picture)
        answer = ask(pipeline, self.text, ANSWER_TOKENS, picture)
        count = next((at + 1 for at, own in enumerate(answer.tokens) if own in placeholders), ANSWER_TOKENS)
        return answer if count == ANSWER_TOKENS else ask(pipeline, self.text, count, picture)

    def _dequantized(self, answer: Answer) -> Array:
        if tuple(answer.tokens) not in self._known:
            self._known[tuple(answer.tokens)] = self._reference.logits(answer.tokens, self._model.floats)
        return self._known[tuple(answer.tokens)]

    def check(self, name: str, answer: Answer, noise: float) -> Check:
        if answer.prompt_length != self._reference.length:
            return Check(name, False, f"GenAI made {answer.prompt_length} tokens of it, not {self._reference.length}.")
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
        return divergence(self._reference.logits(answer.tokens, self._model.source.floats), self._dequantized(answer))
