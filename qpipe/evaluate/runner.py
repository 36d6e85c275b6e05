"""A model that can be asked things: a build in its runtime, or the source."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.turns import chat_prompt
from qpipe.errors import one_line
from qpipe.support.files import Json
from qpipe.support.progress import track

Pair = tuple[list[int], list[int]]  # a context and its continuation
Likelihood = tuple[float, bool]  # a continuation's log probability, and whether it is the likeliest at every step
TOKENS_A_BATCH = 2048


@dataclass(frozen=True)
class Question:
    """A text to continue, or a chat. It is answered greedily, and otherwise with the model's own settings."""

    kind: str
    limit: int  # new tokens
    text: str = ""
    messages: Sequence[Json] = ()
    tools: Sequence[Json] = ()
    key: str = ""  # a right answer has these words
    is_plain: bool = False  # no penalty for repeating applies
    until: Sequence[str] = ()  # the runtime may stop at one of these


@dataclass(frozen=True)
class Reply:
    text: str = ""
    stopped: bool = False  # before the limit
    error: str = ""


class Runner(ABC):
    """A failure is a RuntimeError."""

    name: str

    @abstractmethod
    def templates(self) -> list[Any]:
        """The chat template that the runtime finds in the build, and any copy that other programs read."""

    @abstractmethod
    def logits(self, tokens: Array) -> Array:
        """Of a sample, or of as much of it as the runtime takes unchanged."""

    @abstractmethod
    def answer(self, questions: Sequence[Question]) -> list[Reply]: ...

    @abstractmethod
    def ends_on(self, token: int) -> bool:
        """Whether the token ends a reply."""

    def likelihoods(self, pairs: Sequence[Pair]) -> list[Likelihood]:
        """Choices of one token share their context's pass."""
        found: list[Likelihood] = []
        for given, alike in groupby(track(pairs, f"tasks: {self.name}"), lambda own: [*own[0], *own[1]][:-1]):
            logits = self.logits(np.array(given))
            found += [likelihood(logits[-len(continuation) :], continuation) for _, continuation in alike]
        return found

    def close(self) -> None:  # noqa: B027
        """Ends any process that it has started."""


def likelihood(logits: Array, continuation: list[int]) -> Likelihood:
    shifted = logits - logits.max(1, keepdims=True)
    chosen = shifted[np.arange(len(shifted)), continuation] - np.log(np.exp(shifted).sum(1))
    return float(chosen.sum()), logits.argmax(1).tolist() == continuation


def reply_of(tokens: Sequence[int], limit: int, stops: Collection[int], tokenizer: Any) -> Reply:
    """Markers stay in the text: a tool call has them, and so has a reply that runs past its end."""
    end = next((at for at, token in enumerate(tokens[:limit]) if token in stops), min(len(tokens), limit))
    known = [token for token in tokens[:end] if token < len(tokenizer)]
    return Reply(tokenizer.decode(known, clean_up_tokenization_spaces=False), end < limit)


def is_done(tokens: list[int], question: Question, tokenizer: Any) -> bool:
    """By the question's own terms."""
    text = reply_of(tokens, question.limit, (), tokenizer).text if question.until else ""
    return len(tokens) >= question.limit or any(own in text for own in question.until)


def prompt_of(question: Question, tokenizer: Any) -> list[int]:
    if not question.messages:
        return tokenizer(question.text, verbose=False).input_ids
    return tokenizer(chat_prompt(tokenizer, question.messages, question.tools), add_special_tokens=False).input_ids


def batches(lengths: dict[int, int]) -> Iterator[list[int]]:
    """The keys, shortest first, in batches of a bounded size once they are padded."""
    batch: list[int] = []
    for key in sorted(lengths, key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[key] > TOKENS_A_BATCH:
            yield batch
            batch = []
        batch.append(key)
    yield from [batch] if batch else []


class TokenRunner(Runner):
    """For a runtime that takes tokens from transformers' tokenizer, several prompts at a time."""

    def __init__(self, name: str, tokenizer: Any, stops: Collection[int]) -> None:
        self.name, self.tokenizer, self.stops = name, tokenizer, stops

    def templates(self) -> list[Any]:
        return [self.tokenizer.chat_template]

    @abstractmethod
    def generate(self, prompts: list[list[int]], questions: list[Question]) -> list[list[int]]:
        """The new tokens, which may go on past a stop or a limit. The questions are all plain, or none is."""

    def ends_on(self, token: int) -> bool:
        return token in self.stops

    def answer(self, questions: Sequence[Question]) -> list[Reply]:
        prompts, replies = dict[int, list[int]](), dict[int, Reply]()
        for at, question in enumerate(questions):
            try:
                prompts[at] = prompt_of(question, self.tokenizer)
            except Exception as error:  # a template can raise anything
                replies[at] = Reply(error=one_line(error))
        groups = [
            batch
            for is_plain in (False, True)
            for batch in batches(
                {
                    at: len(own) + questions[at].limit
                    for at, own in prompts.items()
                    if questions[at].is_plain == is_plain
                }
            )
        ]
        for batch in track(groups, f"answers: {self.name}"):
            found = self.generate([prompts[at] for at in batch], [questions[at] for at in batch])
            for at, tokens in zip(batch, found, strict=True):
                replies[at] = reply_of(tokens, questions[at].limit, self.stops, self.tokenizer)
        return [replies[at] for at in range(len(questions))]

    def has_ended(self, tokens: list[int], question: Question) -> bool:
        return is_done(tokens, question, self.tokenizer) or any(token in self.stops for token in tokens)
