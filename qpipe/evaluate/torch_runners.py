"""transformers' `generate` as a Runner: for a model in memory, and for one whose weights are streamed."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.tokenizer import declared_settings, end_token_ids, ids_of
from qpipe.errors import one_line
from qpipe.evaluate.reference import Streamed
from qpipe.evaluate.runner import Likelihood, Pair, Question, TokenRunner, batches, likelihood
from qpipe.model.source import SourceModel
from qpipe.model.stream import Floats, Hooks
from qpipe.runtime.greedy import generating_with
from qpipe.support.progress import track


@torch.no_grad()
def logits_of(model: Any, tokens: Array) -> Array:
    return model(torch.tensor(tokens, device=model.device)[None], use_cache=False).logits[0].float().cpu().numpy()


class _Generating(TokenRunner):
    def __init__(self, name: str, model: Any, tokenizer: Any, stops: Collection[int], penalty: float | None) -> None:
        super().__init__(name, tokenizer, stops)
        self._model, self._penalty = model, penalty

    def _running(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _batch(self, prompts: list[list[int]], questions: list[Question]) -> list[list[int]]:
        """A prompt is padded with its own first token, so that the penalty falls on no other."""
        width, device = max(map(len, prompts)), self._model.device
        ids = torch.tensor([own[:1] * (width - len(own)) + own for own in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(own)) + [1] * len(own) for own in prompts], device=device)

        def have_ended(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor(list(map(self.has_ended, tokens[:, width:].tolist(), questions)), device=device)

        penalty = None if questions[0].is_plain else self._penalty
        config = GenerationConfig(max_new_tokens=max(own.limit for own in questions), repetition_penalty=penalty)
        with self._running(), generating_with(self._model, config):
            return self._model.generate(ids, attention_mask=mask, stopping_criteria=[have_ended])[:, width:].tolist()


class TorchRunner(_Generating):
    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        own = model.generation_config
        super().__init__(name, model, tokenizer, ids_of(own.eos_token_id), own.repetition_penalty)

    def logits(self, tokens: Array) -> Array:
        return logits_of(self._model, tokens)

    def generate(self, prompts: list[list[int]], questions: list[Question]) -> list[list[int]]:
        try:
            return self._batch(prompts, questions)
        except MemoryError:
            raise
        except Exception as error:  # a class can raise anything
            if len(prompts) == 1:
                raise RuntimeError(one_line(error)) from None
        # Some classes take no padding.
        return [self.generate([prompt], [own])[0] for prompt, own in zip(prompts, questions, strict=True)]


class StreamedRunner(_Generating):
    """The source's code, on its own weights unless `floats` gives others. Each step reads them all."""

    def __init__(
        self, name: str, source: SourceModel, tokenizer: Any, floats: Floats | None = None, hooks: Hooks | None = None
    ) -> None:
        self._streamed = Streamed(source, floats, hooks, is_shared=False)  # `generate` leaves state in some classes
        penalty = declared_settings(source.side_files).get("repetition_penalty")
        super().__init__(name, self._streamed.module, tokenizer, end_token_ids(source.side_files, tokenizer), penalty)

    def _running(self) -> AbstractContextManager[Any]:
        return self._streamed.running()

    def _ends(self, rows: list[list[int]], counts: list[int]) -> list[Array]:
        """The logits at each row's last positions. Padding on the right changes none of them."""
        width = max(map(len, rows))
        inputs = self._streamed.head_inputs(np.array([row + row[-1:] * (width - len(row)) for row in rows]), self.name)
        wanted = [own[len(row) - count : len(row)] for own, row, count in zip(inputs, rows, counts, strict=True)]
        return np.split(self._streamed.logits(torch.cat(wanted)), np.cumsum(counts)[:-1])

    def logits(self, tokens: Array) -> Array:
        return self._ends([tokens.tolist()], [len(tokens)])[0]

    def last_logits(self, tokens: list[int], count: int) -> Array:
        return self._ends([tokens], [count])[0]

    def likelihoods(self, pairs: Sequence[Pair]) -> list[Likelihood]:
        alike: dict[tuple[tuple[int, ...], int], list[int]] = {}
        for at, (context, continuation) in enumerate(pairs):
            alike.setdefault(((*context, *continuation)[:-1], len(continuation)), []).append(at)
        inputs, found = list(alike), dict[int, Likelihood]()
        for batch in track(list(batches(dict(enumerate(len(own[0]) for own in inputs)))), f"tasks: {self.name}"):
            ends = self._ends([list(inputs[at][0]) for at in batch], [inputs[at][1] for at in batch])
            for at, logits in zip(batch, ends, strict=True):
                found |= {own: likelihood(logits, pairs[own][1]) for own in alike[inputs[at]]}
        return [found[at] for at in range(len(pairs))]

    def generate(self, prompts: list[list[int]], questions: list[Question]) -> list[list[int]]:
        """With no cache, if the model has only a mapping, or a class that takes no padding."""
        with suppress(Exception):
            return self._batch(prompts, questions)
        new: list[list[int]] = [[] for _ in prompts]
        while left := [at for at, own in enumerate(new) if not self.has_ended(own, questions[at])]:
            for at, logits in zip(
                left, self._ends([prompts[at] + new[at] for at in left], [1] * len(left)), strict=True
            ):
                new[at].append(int(logits.argmax()))
        return new

    @torch.no_grad()
    def cache_layers(self) -> list[tuple[int, int | None]] | None:
        """For each layer of the class's KV cache, its values a token and its window. None if it has no such cache."""
        with suppress(Exception), self._running():
            cache = self._model(
                input_ids=torch.tensor([self.tokenizer("a b").input_ids]), use_cache=True
            ).past_key_values
            layers = (own for own in cache.layers if getattr(own, "keys", None) is not None and own.keys.numel())
            return [
                (own.keys[0, :, 0].numel() + own.values[0, :, 0].numel(), getattr(own, "sliding_window", None))
                for own in layers
            ]
        return None
