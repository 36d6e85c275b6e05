"""A tokenizer -> the keys from which llama.cpp makes its own."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from qpipe.checkpoint.gguf import side_files as kinds
from qpipe.checkpoint.gguf.splitting import STEPS, WHOLE_WORDS, steps_of
from qpipe.checkpoint.source import WHOLE_VOCABULARIES
from qpipe.checkpoint.tokenizer import end_token_ids
from qpipe.errors import refusal
from qpipe.support.files import Json, read_json

_OTHER_TARGET = "use target=openvino, which converts the tokenizer as it is."
_VOCABULARIES = {*WHOLE_VOCABULARIES, "vocab.json", "merges.txt"}
_PHI3_MARKERS = {"<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"}


def splitting_of(described: Json) -> str | None:
    """`tokenizer.ggml.pre` for the contents of a tokenizer.json; None for SentencePiece's way."""
    model = described["model"]
    if model.get("type", "BPE") != "BPE":
        raise refusal(f"the tokenizer is {model['type']}, and GGUF builds need byte-pair merges.", _OTHER_TARGET)
    if model.get("byte_fallback"):
        return None
    steps = steps_of(described.get("pre_tokenizer"))
    names = [name for name, own in STEPS.items() if own == steps]
    if not names:
        raise refusal(
            f"llama.cpp has no pre-tokenizer that splits text as this one does: {list(steps)}.", _OTHER_TARGET
        )
    return min(names, key=lambda name: (name in WHOLE_WORDS) != bool(model.get("ignore_merges")))


def tokenizer_bytes(side_files: list[Path], rows: int) -> int:
    """A bound on the size of `tokenizer_keys`, for the plan, which loads no tokenizer."""
    vocabularies = {path.name: path for path in side_files if path.name in _VOCABULARIES}
    templates = sum(path.stat().st_size for path in side_files if path.name not in vocabularies)
    with suppress(KeyError, TypeError, AttributeError):  # there is no such file, or the plan refuses it
        described = read_json(vocabularies["tokenizer.json"])
        tokens = {*described["model"]["vocab"], *(own["content"] for own in described.get("added_tokens", ()))}
        merges = [own if isinstance(own, str) else " ".join(own) for own in described["model"]["merges"]]
        texts = [*tokens, *merges, *[f"[PAD{rows}]"] * (rows - len(tokens))]
        return templates + 8 * rows + sum(8 + len(own.encode()) for own in texts)  # a type and a score; a length
    return templates + max((path.stat().st_size for path in vocabularies.values()), default=0) + 40 * rows


def has_space_prefix(tokenizer: Any) -> bool:
    return tokenizer.tokenize("a")[0].startswith("▁")


def spaced_tokens(tokenizer: Any) -> dict[int, str]:
    """The added tokens whose ▁ stands for a space, with spaces: llama.cpp matches and prints their text as it is."""
    added = tokenizer.added_tokens_decoder.items()
    spaced = {number: own.content.replace("▁", " ") for number, own in added if "▁" in own.content and not own.special}
    return {number: text for number, text in spaced.items() if number in tokenizer(f"a{text}\n").input_ids}


def tokenizer_keys(tokenizer: Any, side_files: Path, rows: int = 0) -> Json:
    """The list of tokens is filled up, or cut, to the embedding's `rows`."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise refusal("the tokenizer has no form as a tokenizer.json.", "give the model one.")
    described, added = json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.added_tokens_decoder
    splitting, names = splitting_of(described), {number: token for token, number in tokenizer.get_vocab().items()}
    merges = [pair.split(" ", 1) if isinstance(pair, str) else pair for pair in described["model"]["merges"]]

    def kind(number: int) -> int:
        if number in added:
            is_unknown = splitting is None and number == tokenizer.unk_token_id
            return kinds.UNKNOWN if is_unknown else kinds.CONTROL if added[number].special else kinds.USER_DEFINED
        is_byte = splitting is None and re.fullmatch("<0x[0-9A-F]{2}>", names.get(number, ""))
        return kinds.BYTE if is_byte else kinds.NORMAL if number in names else kinds.UNUSED

    names |= spaced_tokens(tokenizer) if splitting is None else {}
    numbers, ends = range(rows or max(names) + 1), end_token_ids(side_files, tokenizer)
    ends = sorted((end for end in ends if end in numbers), key=lambda end: end != tokenizer.eos_token_id)
    plain, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
    adds_bos = whole[:1] != plain[:1]
    if whole[-1:] != plain[-1:]:
        cause = "the tokenizer ends every text with EOS, as for training, and llama.cpp then completes no prompt."
        fix = (
            "set add_eos_token to false in tokenizer_config.json, and take EOS out of tokenizer.json's post_processor."
        )
        raise refusal(cause, fix)
    keys = {
        "tokens": [names.get(number, f"[PAD{number}]") for number in numbers],
        "token_type": [kind(number) for number in numbers],
        "bos_token_id": whole[0] if adds_bos else tokenizer.bos_token_id,
        **dict(zip(kinds.END_KEYS, ends, strict=False)),
        "unknown_token_id": tokenizer.unk_token_id,
        "add_bos_token": adds_bos,
    }
    if splitting:
        keys |= {"model": "gpt2", "pre": splitting, "merges": [" ".join(pair) for pair in merges]}
    else:  # llama.cpp merges the pair whose token has the highest score
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
        keys |= {"model": "llama", "pre": "default", "add_space_prefix": has_space_prefix(tokenizer)}
        keys["scores"] = [scores.get(token, -1e9) for token in keys["tokens"]]
    found = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    templates = tokenizer.chat_template
    named = dict(templates) if isinstance(templates, dict) else {"default": templates}
    found["tokenizer.chat_template"] = named.pop("default", None)
    found |= {f"tokenizer.chat_template.{name}": template for name, template in sorted(named.items())}
    found["tokenizer.chat_templates"] = sorted(named) or None
    if {token.content for token in added.values()} >= _PHI3_MARKERS and any(token.rstrip for token in added.values()):
        found["general.name"] = "phi3"  # only under this name does llama.cpp drop the spaces after a marker
    return {key: value for key, value in found.items() if value is not None}
