"""Rows in the forms that people train on -> documents: plain strings, or conversations."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qpipe.errors import Refusal, refusal, some_of
from qpipe.solver.calibration.rows import PACKED_BYTES_READ, is_message, read_rows
from qpipe.support.files import Json


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]  # as chat templates take them
    tools: list[Any] | None = None


Document = str | Conversation

_FORMS = (  # the columns of each, in the order in which they are tried
    *((key,) for key in ("messages", "conversations", "conversation", "text", "content")),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("prompt", "chosen"),
    ("question", "answer"),
    ("caption",),
    ("texts",),
)
TEXT_COLUMNS = frozenset(key for form in _FORMS for key in form)
_PLAIN = ("text", "content", "caption")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_ROLES |= {own: own for own in ("system", "user", "assistant", "tool")}
_KEPT = ("name", "tool_call_id", "reasoning_content")  # of a message, for the template
_PROSE_WORDS = 8  # a column with this many in some row is text that the user may miss


def read_documents(
    path: Path, column: str | None = None, notes: list[str] | None = None, limit: int = PACKED_BYTES_READ
) -> list[Document]:
    """The documents that hold any text. `notes` is told what is left out."""
    notes, documents, unread = [] if notes is None else notes, list[Document](), dict[str, None]()
    for place, row in read_rows(path, notes, limit):
        where = f"{path}, {place}"
        if isinstance(row, dict):
            document, left = document_of(row, column, where)
            unread |= dict.fromkeys(left)
        elif column:
            raise refusal(f"{where}, has no columns, so none is called {column}.", "remove the column setting.")
        else:
            document = _of_value(row, where)
        if document.strip() if isinstance(document, str) else any(map(_has_text, document.messages)):
            documents.append(document)
    if not documents:
        raise refusal(f"{path} holds no text.", "name a file with text in it.")
    if unread:
        notes.append(
            f"of {path.name}, {some_of(list(unread), 6)} is not read: the column setting picks another column."
        )
    return documents


def _has_text(message: Json) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def document_of(given: Json, column: str | None, place: str) -> tuple[Document, list[str]]:
    """Also the columns with text that it leaves out."""
    row = {str(key).strip().lower(): value for key, value in given.items()}
    forms = [form for form in ([(column.lower(),)] if column else _FORMS) if all(key in row for key in form)]
    if not forms:
        wanted = f"no column {column}" if column else 'no "text" string or "messages" list'
        cause = f"{place}, has {wanted} (its columns: {some_of(list(map(str, given)), 12) or 'none'})."
        raise refusal(cause, "name the one with the text as calib.column (for scoring text, verify.column).")
    form = next((form for form in forms if any(row[key] for key in form)), forms[0])
    used = {*form}
    if len(form) == 1:
        document = _of_value(_unquoted(row[form[0]]) if form[0] not in _PLAIN else row[form[0]], place)
    else:
        asked, answered = (_of_value(row[key], place) for key in form)
        used |= (extras := {key for key in ("input", "context") if isinstance(asked, str) and row.get(key)})
        if isinstance(asked, str):
            asked = "\n\n".join([asked, *(_clean(str(row[key])) for key in sorted(extras))])
        document = _exchange(asked, answered, is_chat=form[1] != "completion" or bool(row.get("system")))
    if isinstance(document, Conversation):
        document, used = _with_preamble(document, row), used | {"system", "tools"}
    return document, [key for key in row if key not in used and _is_prose(row[key])]


def _exchange(asked: Document, answered: Document, is_chat: bool) -> Document:
    """A completion simply follows its prompt, as in training."""
    if isinstance(asked, str) and isinstance(answered, str) and not is_chat:
        return asked + answered
    first, second = (
        [{"role": role, "content": own}] if isinstance(own, str) else own.messages
        for role, own in (("user", asked), ("assistant", answered))
    )
    return Conversation(second if second[:1] == first[:1] else first + second)  # `chosen` can repeat the prompt


def _with_preamble(chat: Conversation, row: Json) -> Conversation:
    system, tools = row.get("system"), _unquoted(row.get("tools"))
    opening = [{"role": "system", "content": _clean(system)}] if isinstance(system, str) and system.strip() else []
    messages = chat.messages if chat.messages[:1] == opening else opening + chat.messages
    return Conversation(messages, _without_nulls(tools) if isinstance(tools, list) and tools else None)


def _is_prose(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and is_message(value[0])
    return isinstance(value, str) and (value.count(" ") >= _PROSE_WORDS or (len(value) > 24 and not value.isascii()))


def _unquoted(value: Any) -> Any:
    """A table can hold a list or an object as its JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[{", '{"', "[\n")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(own) for key, own in value.items() if own is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    return _clean(value) if isinstance(value, str) else value


def _of_value(value: Any, place: str) -> Document:
    if isinstance(value, list) and value and type(value[0]) is int:
        raise refusal(f"{place}, has token ids, which are not read.", "use the text that they were made from.")
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):  # an image's captions
        return _clean("\n".join(value))
    if isinstance(value, list):
        return Conversation([_message(own, place) for item in value for own in _turns(item)])
    if isinstance(value, str | None):
        return _clean(value or "")
    raise _bad_row(place, "is not text or a conversation")


def _turns(item: Any) -> list[Any]:
    """The Cauldron has a question and its answer in one item."""
    is_pair = isinstance(item, dict) and item.keys() >= {"user", "assistant"} and not is_message(item)
    return [{"role": role, "content": item[role]} for role in ("user", "assistant")] if is_pair else [item]


def _message(item: Any, place: str) -> Json:
    if not is_message(item) or not ("content" in item or "value" in item or "tool_calls" in item):
        raise _bad_row(place, "has a message with no role or no content")
    role, content = str(item.get("role") or item.get("from")), item.get("content") or item.get("value") or ""
    if isinstance(content, list):  # typed parts; `image_rows` reads the images
        content = "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    if not isinstance(content, str):
        raise _bad_row(place, "has a message whose content is not text")
    message: Json = {"role": _ROLES.get(role.strip().lower(), role), "content": _clean(content)}
    message |= {key: _clean(item[key]) for key in _KEPT if isinstance(item.get(key), str)}
    if calls := _unquoted(item.get("tool_calls")):
        if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
            raise _bad_row(place, "has tool_calls that are not a list of objects")
        message["tool_calls"] = [_call(call) for call in _without_nulls(calls)]
    return message


def _call(call: Json) -> Json:
    """OpenAI's format has the arguments as a string, and templates take an object."""
    function = call.get("function")
    if isinstance(function, dict) and "arguments" in function:
        return call | {"function": function | {"arguments": _without_nulls(_unquoted(function["arguments"]))}}
    return call


def _clean(text: str) -> str:
    """JSON can hold half of a surrogate pair, which tokenizers reject."""
    return text.encode("utf-8", "replace").decode("utf-8")


def _bad_row(place: str, how: str) -> Refusal:
    fix = 'write each row as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'
    return refusal(f"{place}, {how}.", fix)
