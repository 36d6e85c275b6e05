"""Generation in GenAI, judged token by token against the graph's own logits for the finished sequences."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from qpipe.checkpoint.tensors import Array
from qpipe.evaluate.scores import log_probabilities
from qpipe.model.info import ModelInfo
from qpipe.model.mapped.rope import frequencies
from qpipe.targets.openvino.pipelines import fixed_length, open_as_npu
from qpipe.targets.openvino.scorer import Scorer
from qpipe.targets.trial import Check

NEW_TOKENS, BEAMS = 8, 3
TIE_SLACK = 0.02
_PROMPT_LENGTHS = (24, 17, 9)
_LONGEST_REACH = 1024


@dataclass(frozen=True)
class Generated:
    prompt: Array
    tokens: list[int]
    score: float | None = None  # of a beam: its mean log probability, as GenAI reports it


def make_prompts(info: ModelInfo, text: Array) -> list[Array]:
    """Prompts of uneven length. They pass a window, a chunk or a switch of rope frequencies that is in easy reach."""
    limits, spec = [mask.window or mask.chunk or 0 for mask in info.mixing.masks], info.spec
    if spec:
        limits += [frequencies(own.rope, spec.rotary_dim).switch_at for own in spec.layers if own.rope]
    reach = max((limit for limit in limits if limit <= _LONGEST_REACH), default=0)
    flat = text.reshape(-1)
    room = max(1, info.max_positions - NEW_TOKENS) if info.has_position_table else reach + max(_PROMPT_LENGTHS)
    return [
        np.resize(np.roll(flat, -97 * row), min(reach + length, room)) for row, length in enumerate(_PROMPT_LENGTHS)
    ]


def generate(pipeline: Any, prompts: list[Array]) -> dict[str, list[Generated]]:
    batches = {"greedy": (prompts[:1], 1), "batched": (prompts, 1), "beams": (prompts[:2], BEAMS)}
    return {kind: _run(pipeline, *batch) for kind, batch in batches.items()}


def generate_as_npu(build: Path, prompts: list[Array]) -> list[Generated]:
    """That pipeline takes one prompt at a time, and has no beams."""
    pipeline = open_as_npu(build, max(map(len, prompts)))
    return [item for prompt in prompts for item in _run(pipeline, [prompt])]


def _run(pipeline: Any, batch: list[Array], beams: int = 1) -> list[Generated]:
    ids = np.zeros((len(batch), max(map(len, batch))), np.int64)
    mask = np.zeros_like(ids)
    for row, prompt in enumerate(batch):
        ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, 1
    result = pipeline.generate(genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(mask)), fixed_length(NEW_TOKENS, beams))
    rows = zip(batch, result.tokens, result.scores, strict=True)
    return [Generated(prompt, list(tokens), score if beams > 1 else None) for prompt, tokens, score in rows]


class Tokens(genai.StreamerBase):  # type: ignore[misc]
    """VLMPipeline returns text, and streams the ids."""

    def __init__(self, is_done: Callable[[list[int]], bool] = lambda _: False) -> None:
        super().__init__()
        self.tokens, self._is_done = list[int](), is_done

    def write(self, tokens: int | list[int]) -> Any:
        self.tokens += tokens if isinstance(tokens, list) else [tokens]
        return genai.StreamingStatus.STOP if self._is_done(self.tokens) else genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    prompt_length: int
    score: float  # the sum of their log probabilities, as GenAI reports it


def ask(pipeline: Any, prompt: str, count: int, picture: Array | None = None) -> Answer:
    streamer, config = Tokens(), fixed_length(count)
    config.logprobs = 1
    images = [] if picture is None else [ov.Tensor(picture[None])]
    result = pipeline.generate(prompt, images=images, generation_config=config, streamer=streamer)
    return Answer(streamer.tokens, result.perf_metrics.get_num_input_tokens(), result.scores[0])


def generate_from_text(pipeline: Any, tokenizer: Any, prompts: list[Array]) -> dict[str, list[Generated]]:
    """VLMPipeline takes one text at a time."""
    texts = [tokenizer.decode(prompt, skip_special_tokens=True) for prompt in prompts]
    answers = ((np.array(tokenizer(text).input_ids), ask(pipeline, text, NEW_TOKENS).tokens) for text in texts)
    return {"greedy": [Generated(*answer) for answer in answers]}


class Judge:
    """Measures how far each generated token is from the graph's own choice, in nats.

    Near ties may fall either way, hence a small slack. Rounded activations add `noise`, the usual change that
    they make to a token's log probability; single tokens can move much further, so then the mean is judged.
    """

    def __init__(self, scorer: Scorer, noise: float = 0.0) -> None:
        self._scorer, self._noise = scorer, noise
        self._known: dict[bytes, tuple[Array, Array]] = {}

    def check(self, name: str, sequences: list[Generated]) -> Check:
        if short := [item for item in sequences if not item.tokens]:
            return Check(name, False, f"{len(short)} of {len(sequences)} prompts gave no tokens.")
        misses = np.concatenate([self._misses(item) for item in sequences])
        miss, limit = misses.mean() if self._noise else misses.max(), TIE_SLACK + 2 * self._noise
        count = sum(len(item.tokens) for item in sequences)
        detail = f"{count} tokens, off the graph's own log probabilities by {miss:.2g} (limit {limit:.2g})"
        return Check(name, bool(miss <= limit), detail)

    def _misses(self, item: Generated) -> Array:
        whole = np.concatenate([item.prompt, item.tokens])
        if whole.tobytes() not in self._known:
            steps = log_probabilities(self._scorer(whole[:-1])[len(item.prompt) - 1 :])
            self._known[whole.tobytes()] = steps[np.arange(len(steps)), item.tokens], steps.max(-1)
        chosen, best = self._known[whole.tobytes()]
        return best - chosen if item.score is None else np.abs([chosen.mean() - item.score])
