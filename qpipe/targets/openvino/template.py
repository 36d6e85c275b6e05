"""The chat template for GenAI, which gives it each message's content as a string."""

import re
from typing import Any

from qpipe.checkpoint.turns import chat_prompt, takes_only_parts
from qpipe.errors import one_line
from qpipe.targets.trial import Check

CONVERSATION = (
    {"role": "user", "content": "Name a café drink."},
    {"role": "assistant", "content": "Espresso."},
    {"role": "user", "content": "And another?"},
)
_AS_PARTS = (
    "{%- set qpipe = namespace(messages=[]) -%}{%- for message in messages -%}"
    "{%- set parts = [{'type': 'text', 'text': message['content']}] -%}"
    "{%- set turn = {'role': message['role'], 'content': parts} if message['content'] is string else message -%}"
    "{%- set qpipe.messages = qpipe.messages + [turn] -%}"
    "{%- endfor -%}{%- set messages = qpipe.messages %}"
)


def for_genai(tokenizer: Any) -> Any:
    """Its engine has `capitalize` as a method, and not as a filter."""
    if not isinstance(template := tokenizer.chat_template, str):
        return template
    return _AS_PARTS * takes_only_parts(tokenizer) + re.sub(r"\s*\|\s*capitalize\b(\(\))?", ".capitalize()", template)


def compare_templates(source: Any, converted: Any) -> Check:
    try:
        expected = chat_prompt(source, CONVERSATION)
        actual = converted.apply_chat_template(list(CONVERSATION), add_generation_prompt=True)
    except Exception as error:  # Jinja's errors and the runtime's
        return Check("chat template", False, f"it does not render: {one_line(error)}")
    if actual != expected:
        return Check("chat template", False, f"it renders {actual!r}, not {expected!r}.")
    return Check("chat template", True, "renders as in transformers")
