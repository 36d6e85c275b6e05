"""A build's answers against its source's. Nothing that the source does too is held against the build.

A miss is one worse answer, which rounding causes now and then. A fault is something wrong with the build's files.
"""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from qpipe.checkpoint.turns import chat_prompt
from qpipe.evaluate.questions import LONG, TOOL_CALL
from qpipe.evaluate.runner import Question, Reply, Runner, prompt_of
from qpipe.support.files import Json

SAME, DIFFERS, NOT_JUDGED = "same", "differs", "not judged"
MISSES = WRONG, LOOPS, RUNS_ON = "misses the answer", "loops", "runs on"
_LOOPING, _RUN = 0.5, 3  # the share of a reply's runs of tokens that came before, and their length


@dataclass
class Behaviour:
    runtime: str | None = None
    answers: list[Json] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def lost_long_prompt(self) -> bool:
        return any(own["kind"] == LONG and own["finding"] == WRONG for own in self.answers)

    def summary(self, is_judged: bool) -> Json:
        findings = [own["finding"] for own in self.answers if is_judged and own["finding"] != NOT_JUDGED]
        counts = {"judged": len(findings), "missed": sum(own in MISSES for own in findings)}
        return {"runtime": self.runtime, **counts, "faults": self.faults, "answers": self.answers}


def _repeated(tokens: list[int]) -> float:
    runs = [tuple(tokens[at : at + _RUN]) for at in range(len(tokens) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0


def _has_key(question: Question, reply: Reply) -> bool:
    return bool(re.search(rf"\b{re.escape(question.key)}\b", reply.text, re.IGNORECASE))


def finding_of(question: Question, source: Reply, build: Reply, tokenizer: Any) -> str:
    if build.error or (question.kind == LONG and not source.text):
        return NOT_JUDGED
    if (source.text.strip(), source.stopped) == (build.text.strip(), build.stopped):
        return SAME
    expected, found = (tokenizer(own.text, add_special_tokens=False).input_ids for own in (source, build))
    if _has_key(question, source) and not _has_key(question, build):
        return WRONG
    if not build.stopped and _repeated(found) >= _LOOPING > 2 * _repeated(expected):
        return LOOPS
    return RUNS_ON if source.stopped and 3 * len(expected) <= question.limit and not build.stopped else DIFFERS


def _compare_templates(questions: Sequence[Question], tokenizer: Any, template: Any, found: Behaviour) -> None:
    """Both in transformers' engine, which leaves out what a runtime does to every template alike."""
    chats = [own for own in questions if own.messages]
    if not chats or template == tokenizer.chat_template:
        return
    if not template:
        found.faults.append("the build has no chat template, and the source has one.")
        return
    other = copy.copy(tokenizer)
    other.chat_template = template
    for chat in chats:
        wanted, given = chat_prompt(tokenizer, chat.messages, chat.tools), None
        with suppress(Exception):  # a template can raise anything
            given = chat_prompt(other, chat.messages, chat.tools)
        if given is not None and given.removeprefix(bos := tokenizer.bos_token or "") == wanted.removeprefix(bos):
            continue
        if chat.kind == TOOL_CALL:
            found.warnings.append("the build's chat template writes tools otherwise than the source's.")
        elif given is not None and _frame(given, chat, tokenizer) == _frame(wanted, chat, tokenizer):
            found.warnings.append("the build's chat template has another system prompt than the source's.")
        else:
            wrote = "cannot be rendered" if given is None else f"writes {given[-160:]!r}"
            found.faults.append(f"the build's chat template {wrote}, where the source's writes {wanted[-160:]!r}.")
            return


def _frame(prompt: str, chat: Question, tokenizer: Any) -> tuple[list[int], str]:
    """The two tokens before the user's first words, and all that follows those."""
    before, _, after = prompt.partition(chat.messages[0]["content"])
    return tokenizer(before, add_special_tokens=False).input_ids[-2:], after


def examine(
    runner: Runner, questions: Sequence[Question], expected: Sequence[Reply], tokenizer: Any, end_token: int | None
) -> Behaviour:
    """`tokenizer` is the source's, and `end_token` the one that ends its replies."""
    found = Behaviour(runner.name)
    for template in runner.templates():
        if not found.faults:
            _compare_templates(questions, tokenizer, template, found)
    if end_token is not None and not runner.ends_on(end_token):
        found.faults.append(
            f"it does not stop on {tokenizer.decode([end_token])} (id {end_token}), which ends the source's replies."
        )
    for question, source, build in zip(questions, expected, runner.answer(questions), strict=True):
        if build.error:
            kept = found.warnings if question.messages else found.faults  # a runtime can lack what a template uses
            kept.append(f"{runner.name} gives no answer to a {question.kind}: {build.error}")
        found.answers.append(
            {
                "kind": question.kind,
                "prompt": _shown(question, tokenizer),
                "source": source.text,
                "build": build.text,
                "source_stopped": source.stopped,
                "build_stopped": build.stopped,
                "finding": finding_of(question, source, build, tokenizer),
            }
        )
    found.warnings = list(dict.fromkeys(found.warnings))
    return found


def _shown(question: Question, tokenizer: Any) -> str:
    if question.kind == LONG:
        lines = question.text.split("\n")
        return f"{lines[0]}\n[{len(prompt_of(question, tokenizer)):,} tokens in all]\n{lines[-1]}"
    return question.text or "\n".join(own["content"] for own in question.messages)
