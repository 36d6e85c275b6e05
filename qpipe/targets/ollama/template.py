"""A Jinja chat template -> the text that it puts between messages. Ollama reads only Go's templates."""

import re
from dataclasses import dataclass
from typing import Any

from qpipe.errors import refusal

TODAY = "qpipe0today"  # stands for the date, which Ollama fills in
_MARKS = "qpipe0first", "qpipe0second", "qpipe0third"

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Turns:
    start: str  # before a first message that is the user's
    before_reply: str
    after_reply: str
    end: str  # after the user's last message
    around_system: tuple[str, str] | None  # None: the template takes no system message there

    @property
    def default_system(self) -> str:
        """What the template says in place of a system message."""
        pattern = "(.+)".join(map(re.escape, self.around_system or ()))
        match = pattern and re.fullmatch(pattern, self.start, re.DOTALL)
        return match[1] if match else ""


def chat_of(*turns: tuple[str, str]) -> Chat:
    return [{"role": role, "content": content} for role, content in turns]


def added_start(tokenizer: Any) -> str:
    """The BOS that Ollama, like the tokenizer, puts before every text."""
    plain, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
    return tokenizer.decode(whole[:1]) if whole[:1] != plain[:1] else ""


def rendered(tokenizer: Any, chat: Chat, today: str = TODAY) -> str | None:
    """Less that BOS. None if the template rejects the chat."""
    template = re.sub(r"strftime_now\([^()]*\)", repr(today), tokenizer.get_chat_template())
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    try:
        return tokenizer.apply_chat_template(chat, **options).removeprefix(added_start(tokenizer))
    except Exception:  # a template is code, and can raise anything
        return None


def _between(tokenizer: Any, *roles: str) -> list[str] | None:
    marks = _MARKS[: len(roles)]
    text = rendered(tokenizer, chat_of(*zip(roles, marks, strict=True))) or ""
    pieces = re.split(f"({'|'.join(marks)})", text)
    return pieces[::2] if tuple(pieces[1::2]) == marks else None


def turns_of(tokenizer: Any) -> Turns | None:
    """None for a model with no template."""
    if not tokenizer.chat_template:
        return None
    single, several = _between(tokenizer, "user"), _between(tokenizer, "user", "assistant", "user")
    if not (single and several and single == several[::3]):
        cause = "the chat template is more than fixed text between the messages, so qpipe cannot write it for Ollama."
        raise refusal(cause, "set target=gguf, which keeps the template as it is.")
    system = _between(tokenizer, "system", "user")
    start, before_reply, after_reply, end = several
    return Turns(start, before_reply, after_reply, end, (system[0], system[1]) if system and system[2] == end else None)


def _literal(text: str) -> str:
    """As Go's strings, so that no text is read as an action, or ends the Modelfile's quotes."""

    def quoted(piece: str) -> str:
        escaped = re.sub(r'["\\\x00-\x1f\x7f]', lambda own: f"\\x{ord(own[0]):02x}", piece).replace(r"\x0a", r"\n")
        return f'{{{{ "{escaped}" }}}}' if piece else ""

    return "{{ currentDate }}".join(map(quoted, text.split(TODAY)))


def go_template(turns: Turns | None) -> str:
    """Where the source takes no system message, one starts the user's turn."""
    if turns is None:
        return "{{ .Prompt }}"
    before_system, after_system = turns.around_system or (turns.start, "\n\n")
    lines = (
        '{{ $last := "" }}{{ range .Messages -}}',
        f'{{{{ if eq .Role "assistant" }}}}{_literal(turns.before_reply)}',
        f'{{{{- else if eq $last "assistant" }}}}{_literal(turns.after_reply)}',
        f'{{{{- else if eq $last "system" }}}}{_literal(after_system)}',
        '{{- else if ne $last "" }}' + _literal("\n\n"),
        f'{{{{- else if eq .Role "system" }}}}{_literal(before_system)}',
        f"{{{{- else }}}}{_literal(turns.start)}",
        "{{- end }}{{ .Content }}{{ $last = .Role }}{{ end -}}",
        f'{{{{ if ne $last "assistant" }}}}{_literal(turns.end)}{{{{ end }}}}',
    )
    return "\n".join(lines)
