"""The source's side of every comparison. It is cached, so the builds of one model share it."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.errors import QpipeError
from qpipe.evaluate.questions import LONG, NEEDLE, prose
from qpipe.evaluate.reference import Reference, holding, source_reference
from qpipe.evaluate.runner import Question, Reply, likelihood, prompt_of, reply_of
from qpipe.evaluate.torch_runners import StreamedRunner
from qpipe.model.mapping_check import Comparison, compare_maths
from qpipe.model.source import MANIFEST, SourceModel
from qpipe.support import machine
from qpipe.support.code import code_hash
from qpipe.support.environment import cache_folder
from qpipe.support.files import Json, read_json, write_json
from qpipe.support.hashing import digest, file_hash

_PROBED_TOKENS = 64
_GUESSING = 0.8  # of the loss of a uniform guess. Small trained models are under 0.5, and random ones over 1
_SURE = math.log(0.9)


class SourceSide:
    def __init__(self, source: SourceModel, tokenizer: Any) -> None:
        self._source, self._held = source, copy.copy(source)
        self.tokenizer, self._folder = tokenizer, cache_folder() / "reference"
        code = [code_hash(__name__), version("torch"), version("transformers")]
        self._key = [file_hash(source.side_files / MANIFEST), code, machine.cpu_name()]

    def remembered(self, key: object, compute: Callable[[], Any]) -> Any:
        """`compute` gives JSON. The model, the code and the CPU are part of every key."""
        path = self._folder / f"{digest([self._key, key])}.json"
        with suppress(QpipeError, KeyError):  # not there yet, or damaged
            if (stored := read_json(path))["digest"] == digest(stored["value"]):
                return stored["value"]
        value = compute()
        write_json(path, {"format_version": 1, "digest": digest(value), "value": value})
        return value

    @contextmanager
    def at_hand(self) -> Iterator[None]:
        """For a spell of many passes, with no build in memory."""
        with holding(self._source.merged, self._source.info) as self._held.merged:  # type: ignore[method-assign]
            yield

    @cached_property
    def runner(self) -> StreamedRunner:
        return StreamedRunner("the source", self._held, self.tokenizer)

    def reference(self, tokens: Array) -> Reference:
        memo = self._folder / f"{digest([self._key, tokens.tolist()])}.safetensors"
        return source_reference(self._source, self._held.floats, tokens, memo)

    def mapping_check(self) -> Comparison | None:
        """A build from a wrong mapping can agree with the class on short texts."""
        found = self.remembered("mapping", lambda: (own := compare_maths(self._held)) and asdict(own))
        return found and Comparison(**found)

    @cached_property
    def is_trained(self) -> bool:
        """By its loss on plain English, whatever the scoring text is."""
        info = self._source.info
        tokens = self.tokenizer(prose()[:1000]).input_ids[: min(_PROBED_TOKENS, info.max_positions)]

        def predicts() -> bool:
            loss = -likelihood(self.runner.logits(np.array(tokens[:-1])), tokens[1:])[0] / len(tokens[1:])
            return loss < _GUESSING * math.log(min(info.vocab_size, len(self.tokenizer)))

        return self.remembered(["trained", tokens], predicts)

    def cache_layers(self) -> list[list[int | None]] | None:
        return self.remembered("KV cache", lambda: self.runner.cache_layers())

    def replies(self, questions: Sequence[Question]) -> list[Reply]:
        def compute() -> list[Json]:
            short = iter(self.runner.answer([own for own in questions if own.kind != LONG]))
            return [asdict(self._recall(own) if own.kind == LONG else next(short)) for own in questions]

        return [Reply(**own) for own in self.remembered(list(map(asdict, questions)), compute)]

    def _recall(self, question: Question) -> Reply:
        """By one pass over the right answer. A near tie would blame a sound build, so it is sure or says nothing."""
        prompt, key = prompt_of(question, self.tokenizer), f"{question.text} {question.key}"
        needle = self.tokenizer(question.text + NEEDLE, verbose=False).input_ids[len(prompt) :][: question.limit]
        logits = self.runner.last_logits(prompt + needle[:-1], len(needle))
        count = len(self.tokenizer(key, verbose=False).input_ids) - len(prompt)
        if not likelihood(logits[:count], needle[:count])[0] > _SURE:
            return Reply()
        chosen = logits.argmax(1).tolist()
        known = next((at + 1 for at, own in enumerate(needle) if own != chosen[at]), len(needle))
        return Reply(reply_of(chosen[:known], question.limit, (), self.tokenizer).text)
