"""The checks in Ollama itself. Its API gives no whole distribution, so llama.cpp's checks come first."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np

from qpipe.evaluate.questions import SAMPLE_TOKENS
from qpipe.evaluate.runner import Question, Reply
from qpipe.evaluate.scores import log_probabilities
from qpipe.support.files import Json
from qpipe.support.progress import track
from qpipe.targets.gguf.layout import exact_context
from qpipe.targets.gguf.runner import SPARE, LlamaRunner
from qpipe.targets.ollama import server as ollama
from qpipe.targets.ollama.template import TODAY, added_start, chat_of, rendered, turns_of
from qpipe.targets.trial import Check, Outcome, Trial, failing_as

MAX_MISS = 0.15  # nats. Ollama's kernels round activations to 8 bits and the cache to 16
_NAME, _QUESTION = "build", "What is the capital of France?"
_PLACES, _LIKELIEST, _SEARCHED = 6, 5, 50
_CHATS = (
    chat_of(("user", _QUESTION)),
    chat_of(
        ("user", "Hello"), ("assistant", "Hi."), ("user", 'Say "{{ no }}"\ntwice.'), ("assistant", "No."), ("user", "é")
    ),
)
_WITH_SYSTEM = (chat_of(("system", "Be brief."), ("user", "Hello")), [*chat_of(("system", "Be brief.")), *_CHATS[1]])


class _OllamaRunner(LlamaRunner):
    """It answers with the Modelfile's template, stops and penalty."""

    def __init__(self, trial: Trial, server: ollama.Server, options: Json) -> None:
        super().__init__(trial)
        self.name, self._ollama = f"Ollama {ollama.version()}", server
        self._options = {key: own for key, own in options.items() if key != "repeat_penalty"}

    def answer(self, questions: Sequence[Question]) -> list[Reply]:
        return [self._reply(own) for own in track(questions, f"answers: {self.name}")]

    def _reply(self, question: Question) -> Reply:
        options = self._options | {"num_predict": question.limit} | ({"repeat_penalty": 1} if question.is_plain else {})
        asked: Json = {"model": _NAME, "stream": False, "options": options}
        try:
            if question.messages:
                found = self._ollama.ask("chat", messages=question.messages, tools=question.tools, **asked)
            else:
                found = self._ollama.ask("generate", prompt=question.text, raw=True, **asked)
        except RuntimeError as error:
            return Reply(error=str(error))
        return Reply(
            found["message"]["content"] if question.messages else found["response"], found.get("done_reason") == "stop"
        )


def with_ollama(outcome: Outcome, trial: Trial) -> Outcome:
    checks, notes, facts = list[Check](), list[str](), dict[str, Any]()
    context = min(exact_context(trial.model.info), max(1024, len(trial.sample), trial.context + SPARE))
    options = {"temperature": 0, "repeat_penalty": 1, "num_ctx": context, "num_thread": trial.threads, "num_gpu": 0}
    asked = {"model": _NAME, "stream": False, "options": options | {"num_predict": 1}}
    with failing_as("Ollama", checks), ollama.serving(trial.work) as server:
        server.create(_NAME, trial.build)
        checks.append(_choices(server, trial, asked))
        checks += _prompts(server, trial.tokenizer, asked, notes)
        reply = server.ask("chat", messages=_CHATS[0], **asked | {"options": options | {"num_predict": SAMPLE_TOKENS}})
        facts["chat"] = {"prompt": _QUESTION, "text": reply["message"]["content"]}
        with closing(_OllamaRunner(trial, server, options)) as runner:
            trial.examine(runner)
    return replace(
        outcome,
        runtime=f"Ollama {ollama.version()} and {outcome.runtime}",
        checks=outcome.checks + checks,
        facts=outcome.facts | facts,
        notes=outcome.notes + notes,
    )


def _choices(server: ollama.Server, trial: Trial, asked: Json) -> Check:
    """The likeliest tokens after some starts of the first sample. Ollama names them by their text alone."""
    tokenizer, sample, misses = trial.tokenizer, trial.sample.tolist(), list[float]()
    for length in range(len(sample) - 1, 1, -1):
        text = tokenizer.decode(sample[:length], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if len(misses) == _PLACES * _LIKELIEST or tokenizer(text).input_ids != sample[:length]:
            continue
        answer = server.ask("generate", prompt=text, raw=True, logprobs=True, top_logprobs=_LIKELIEST, **asked)
        expected = log_probabilities(trial.expected[length - 1 : length])[0]
        texts = {int(own): tokenizer.decode([own]).strip() for own in np.argsort(-expected)[:_SEARCHED]}
        for found in (answer.get("logprobs") or [{}])[0].get("top_logprobs", ()):  # none if the reply ends at once
            same = (own for own, said in texts.items() if said == found["token"].strip())
            misses.append(min((abs(expected[own] - found["logprob"]) for own in same), default=np.inf))
    miss = float(np.median(misses)) if misses else np.inf
    detail = f"{len(misses)} likely tokens, off the dequantized model's by {miss:.2g} nats (limit {MAX_MISS})"
    return Check("Ollama's choices", miss <= MAX_MISS, detail)


def _prompts(server: ollama.Server, tokenizer: Any, asked: Json, notes: list[str]) -> list[Check]:
    if (turns := turns_of(tokenizer)) is None:
        return []

    def is_same(chat: list[dict[str, str]]) -> bool:
        found = server.ask("chat", messages=chat, _debug_render_only=True, truncate=False, **asked)
        return found["_debug_info"]["rendered_template"] == rendered(tokenizer, chat, date.today().isoformat())

    if "tools" in str(tokenizer.chat_template):
        notes.append("the Modelfile's template has plain chats only: no tools, and no switch for reasoning.")
    if TODAY in turns.start:
        notes.append("Ollama writes today's date into the prompt as YYYY-MM-DD, whatever form the chat template has.")
    if not turns.around_system:
        notes.append("the chat template takes no system message, so in Ollama one starts the user's first turn.")
    elif not is_same(_WITH_SYSTEM[1]):
        notes.append(
            "WARNING: in Ollama a system message stays at the start; the chat template moves it in longer chats."
        )
    chats = [*_CHATS, *_WITH_SYSTEM[: bool(turns.around_system)]]
    if differing := [chat for chat in chats if not is_same(chat)]:
        roles = ", ".join(own["role"] for own in differing[0])
        return [Check("Ollama's prompts", False, f"it renders a chat otherwise than transformers: {roles}")]
    start = ", after the BOS that it adds" * bool(added_start(tokenizer))
    return [Check("Ollama's prompts", True, f"transformers' text for {len(chats)} chats{start}")]
