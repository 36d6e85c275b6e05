"""What a build and its source are asked. The answers are short and well known, so that small models have them too."""

from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from typing import Any

import numpy as np

from qpipe.checkpoint.turns import chat_prompt
from qpipe.evaluate.runner import Question, prompt_of

SAMPLE_PROMPT, SAMPLE_TOKENS = "The capital of France is", 12
CHAT, TEXT, TOOL_CALL, LONG = "chat", "text", "tool call", "long prompt"
_CHATS = (  # the turns, and the key
    (("What is the capital of Japan?",), "Tokyo"),
    (("Which planet is called the Red Planet?",), "Mars"),
    (("Who wrote Romeo and Juliet?",), "Shakespeare"),
    (("What is 7 plus 5?",), "12"),
    (("Which gas do plants take in from the air?",), "dioxide"),
    (("Write a Python function that adds two numbers.",), "return"),
    (("My dog is called Biscuit.", "That is a fine name.", "What is my dog called?"), "Biscuit"),
    (("Write one sentence about rain.",), "rain"),
)
_TEXTS = (
    ("Monday, Tuesday, Wednesday,", "Thursday"),
    ("Romeo and Juliet is a play by William", "Shakespeare"),
    ("The Eiffel Tower stands in the city of", "Paris"),
    ("one, two, three, four, five,", "six"),
    ("The President of the United", "States"),
    ("Anna has a dog called Biscuit. Every morning, Anna and her dog", "Biscuit"),
    ("def add(a, b):\n    return a +", "b"),
)
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}, "required": ["city"]}
_TOOL = {"name": "get_weather", "description": "The weather in a city now", "parameters": _CITY}
_CUE = "The lighthouse keeper Oswin Tarrow wrote this password in his green notebook: violet walrus seven"
NEEDLE = " copper lanterns under frozen orchards"
_UNTRAINED_TOKENS, _SHORTEST_LONG = 4, 256


def prose() -> str:
    corpus = files("qpipe.solver.calibration") / "corpus" / "calibration"
    return "\n\n".join((corpus / f"{name}.txt").read_text("utf-8") for name in ("encyclopedia", "everyday", "formal"))


def _chats(tokenizer: Any, limit: int) -> list[Question]:
    """Those that the model's template takes."""

    def chat(kind: str, turns: tuple[str, ...], key: str) -> Question:
        messages = [{"role": ("user", "assistant")[at % 2], "content": said} for at, said in enumerate(turns)]
        return Question(kind, limit, messages=messages, key=key)

    call = chat(TOOL_CALL, ("What is the weather in Oslo now?",), "get_weather")
    found = []
    for own in (*(chat(CHAT, *own) for own in _CHATS), replace(call, tools=[{"type": "function", "function": _TOOL}])):
        with suppress(Exception):  # a template can raise anything
            needed = own.key if own.tools else own.messages[-1]["content"]
            found += [own] if needed in chat_prompt(tokenizer, own.messages, own.tools) else []
    return found


def _long(tokenizer: Any, length: int) -> Question:
    """A sentence, then prose up to the length, then the sentence's first half."""
    start, end, limit = (
        f"{_CUE}{NEEDLE}.\n\n",
        f"\n\n{_CUE}",
        len(tokenizer(NEEDLE, add_special_tokens=False).input_ids),
    )
    room = length - limit - len(tokenizer(start + end).input_ids) - 8  # the joins can split otherwise
    words = tokenizer(prose()[: 8 * length], add_special_tokens=False, verbose=False).input_ids
    text = start + tokenizer.decode(np.resize(words, max(room, 1)).tolist()) + end
    return Question(LONG, limit, text, key=NEEDLE.split()[0], is_plain=True)


def questions_for(tokenizer: Any, is_trained: bool, limit: int, long_prompt: int, context: int) -> list[Question]:
    """The first is the sample. A model that has learnt nothing is only asked enough to show that a chat runs."""
    chats = _chats(tokenizer, limit) if tokenizer.chat_template else []
    others = chats or [Question(TEXT, min(limit, SAMPLE_TOKENS), text, key=key) for text, key in _TEXTS]
    if not is_trained:
        others = [replace(own, limit=_UNTRAINED_TOKENS) for own in chats[:1]]
    elif (length := min(long_prompt, context)) >= _SHORTEST_LONG:
        others.append(_long(tokenizer, length))
    room = max(1, min(SAMPLE_TOKENS, context - len(tokenizer(SAMPLE_PROMPT).input_ids)))
    sample = Question(TEXT, room, SAMPLE_PROMPT, key="Paris")
    return [sample, *(own for own in others if len(prompt_of(own, tokenizer)) + own.limit <= context)]
