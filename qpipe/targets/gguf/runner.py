"""A GGUF file in llama-server with its default settings."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from qpipe.checkpoint.gguf.side_files import named_templates
from qpipe.checkpoint.tensors import Array
from qpipe.errors import refusal
from qpipe.evaluate.runner import Likelihood, Pair, Question, Reply, Runner, is_done, reply_of
from qpipe.support.progress import track
from qpipe.targets.gguf import llama_cpp
from qpipe.targets.gguf.server import Server, serving, serving_vocabulary
from qpipe.targets.trial import Opening

SPARE = 64  # room in the context


def text_of(tokenizer: Any, tokens: Any) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).lstrip(" ")


class LlamaRunner(Runner):
    def __init__(self, opening: Opening) -> None:
        if absent := llama_cpp.missing():
            raise refusal(f"GGUF files run in llama.cpp, and there is no {absent[0]}.", f"{llama_cpp.INSTALL}.")
        headers = [llama_cpp.header_of(part) for part in llama_cpp.files_of(opening.build)]
        self.opening, self.file, self.keys = opening, llama_cpp.first_file(opening.build), headers[0].metadata
        self.name, self._started = f"llama.cpp {llama_cpp.programs()} on CPU", ExitStack()

    @cached_property
    def _server(self) -> Server:
        words = ("-t", self.opening.threads, "-c", self.opening.context + SPARE)
        return self._started.enter_context(serving(self.file, *words, is_exact=False))

    def close(self) -> None:
        self._started.close()

    def templates(self) -> list[Any]:
        named = named_templates(self.keys)
        return [named if len(named) > 1 else named.get("default")]

    def ends_on(self, token: int) -> bool:
        return self._server.stops_on(token)

    def logits(self, tokens: Array) -> Array:
        own, text = self.opening, text_of(self.opening.tokenizer, tokens)
        found, logits = llama_cpp.logits(self.file, text, len(tokens) + SPARE, own.threads, own.work)
        same = min(len(found), len(tokens))
        same = next((at for at in range(same) if found[at] != tokens[at]), same)
        if same < max(1, len(tokens) - 8):  # a sample's last tokens can be part of a character or a word
            raise RuntimeError(f"llama.cpp splits the scoring text otherwise, from token {same} of a sample.")
        return logits[:same]

    def likelihoods(self, pairs: Sequence[Pair]) -> list[Likelihood]:
        """A token at a time, as the server scores only what it writes. It keeps the shared start in its cache."""
        found, others = [], (self._server.tokenize("a", False)[-1], len(self.keys["tokenizer.ggml.tokens"]))
        for context, continuation in track(pairs, f"tasks: {self.name}"):
            steps = [
                self._server.chance_of(context + continuation[:at], own, *others) for at, own in enumerate(continuation)
            ]
            found.append((sum(own[0] for own in steps), all(own[1] for own in steps)))
        return found

    def _prompts(self, questions: Sequence[Question]) -> list[str | RuntimeError]:
        """The template is applied on a stand-in: a server that cannot parse it does not start."""
        prompts: list[str | RuntimeError] = [own.text for own in questions]
        if not (chats := [at for at, own in enumerate(questions) if own.messages]):
            return prompts
        try:
            with serving_vocabulary(self.keys, with_template=True) as server:
                for at in chats:
                    try:
                        prompts[at] = server.apply_template(questions[at].messages, questions[at].tools)
                    except RuntimeError as error:
                        prompts[at] = error
        except RuntimeError as error:
            return [error if own.messages else own.text for own in questions]
        return prompts

    def answer(self, questions: Sequence[Question]) -> list[Reply]:
        replies = []
        for question, prompt in zip(track(questions, f"answers: {self.name}"), self._prompts(questions), strict=True):
            if isinstance(prompt, RuntimeError):
                replies.append(Reply(error=str(prompt)))
                continue
            tokens, tokenizer = list[int](), self.opening.tokenizer
            for token in self._server.generated(prompt, **{"repeat_penalty": 1} if question.is_plain else {}):
                tokens.append(token)
                if is_done(tokens, question, tokenizer):
                    break
            replies.append(reply_of(tokens, question.limit, (), tokenizer))
        return replies
