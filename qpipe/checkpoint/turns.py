"""A chat as the model's template writes it, and the token that ends a turn."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qpipe.checkpoint.tokenizer import declared_settings, end_token_ids, ids_of, load_tokenizer
from qpipe.support.files import Json

_ASKED, _REPLY = "Name a drink.", "Espresso"


def _written(tokenizer: Any, messages: Sequence[Json], as_parts: bool, **options: Any) -> str:
    turns = [own | {"content": [{"type": "text", "text": own["content"]}]} if as_parts else own for own in messages]
    return tokenizer.apply_chat_template(turns, tokenize=False, **options)


def takes_only_parts(tokenizer: Any) -> bool:
    """Some vision-language models' templates drop the text of a message that is not a list of parts."""

    def shows_text(as_parts: bool) -> bool:
        with suppress(Exception):  # a template can raise anything
            return _ASKED in _written(tokenizer, [{"role": "user", "content": _ASKED}], as_parts)
        return False

    return not shows_text(False) and shows_text(True)


def chat_prompt(tokenizer: Any, messages: Sequence[Json], tools: Sequence[Json] = ()) -> str:
    as_parts = takes_only_parts(tokenizer)
    return _written(tokenizer, messages, as_parts, tools=list(tools) or None, add_generation_prompt=True)


def _turn_end(tokenizer: Any) -> int | None:
    turns = [{"role": "user", "content": _ASKED}, {"role": "assistant", "content": _REPLY}]
    try:
        text = _written(tokenizer, turns, takes_only_parts(tokenizer))
    except Exception:  # it has no template, or one that raises what it likes
        return None
    after = tokenizer(text.partition(_REPLY)[2], add_special_tokens=False).input_ids
    return next((own for own in after if getattr(tokenizer.added_tokens_decoder.get(own), "special", False)), None)


def reply_end(side_files: Path, tokenizer: Any) -> int | None:
    """Of the tokens that the model stops on in transformers, the one that it uses."""
    declared = [own for own in ids_of(declared_settings(side_files).get("eos_token_id")) if own < len(tokenizer)]
    return next((own for own in (_turn_end(tokenizer), tokenizer.eos_token_id, *declared) if own in declared), None)


def turn_end_notes(side_files: Path) -> list[str]:
    tokenizer = load_tokenizer(side_files)
    if (marker := _turn_end(tokenizer)) is None or marker in end_token_ids(side_files, tokenizer):
        return []
    return [
        f"WARNING: the chat template ends a turn with {tokenizer.decode([marker])}, which is not among the model's "
        f"end tokens, so replies can run on. Add {marker} to eos_token_id in generation_config.json."
    ]
