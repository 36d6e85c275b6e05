"""Documents -> evenly spaced samples of tokens. Rows are joined end to end, so nothing is padded or left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.errors import refusal, some_of
from qpipe.solver.calibration.documents import Document, read_documents
from qpipe.solver.calibration.rendering import rendered
from qpipe.support.files import Json
from qpipe.support.spacing import spread

_WHOLE_TEXT_CHARACTERS, _WHOLE_TEXT_BYTES = 4_000_000, 4_400_000  # past either, only stretches are tokenized
_RUN = 32  # tokens in a row: two texts that share so many overlap
_PIECES_AT_ONCE = 64
_MOST_KINDS = 12  # up to so many files, each is a kind of text; else the kinds are text and chat
_STRETCH_CHARACTERS_A_TOKEN = 16


@dataclass(frozen=True)
class Samples:
    tokens: Array  # int64 [count, length]
    facts: Json
    kinds: Array | None = None  # the kind of text that each token is from


def cut_samples(
    paths: Sequence[Path],
    tokenizer: Any,
    count: int,
    length: int,
    column: str | None = None,
    vocab: int | None = None,
    with_kinds: bool = False,
) -> Samples:
    """Up to `count` samples that do not overlap. Each starts with one BOS, if the tokenizer adds one.

    `vocab` is the number of tokens that the model can read.
    """
    start, notes = start_tokens(tokenizer), list[str]()
    documents = [(path, document) for path in paths for document in read_documents(path, column, notes)]
    texts = [rendered(document, tokenizer, notes) for _, document in documents]
    text, ends = "\n\n".join(texts), np.cumsum([len(own) + 2 for own in texts])
    del texts
    stretch = length * _STRETCH_CHARACTERS_A_TOKEN
    pieces = [text]
    starts: Array = np.zeros(1, int)
    is_long = len(text) > _WHOLE_TEXT_CHARACTERS or len(text.encode()) > _WHOLE_TEXT_BYTES
    if is_long and len(text) > 2 * count * stretch:
        starts = np.linspace(0, len(text) - stretch, count).astype(int)
        pieces = [text[at : at + stretch] for at in starts]
    runs = range(0, len(pieces), _PIECES_AT_ONCE)
    ids = np.concatenate([_token_ids(tokenizer, pieces[at : at + _PIECES_AT_ONCE]) for at in runs])
    kept: Array = np.arange(len(ids))
    if vocab and len(spare := np.unique(ids[ids >= vocab])):
        notes.append(
            f"{some_of(tokenizer.convert_ids_to_tokens(spare.tolist()))} is left out: the model cannot read it."
        )
        kept = kept[ids < vocab]
    kept = kept[ids[kept] != start[0]] if start else kept
    ids = ids[kept]
    body = min(length - len(start), len(ids))
    if body + len(start) < 2 or body < 1:
        raise refusal(f"{paths[0]} gives {len(ids)} token(s), too few to use.", "name a file with more text in it.")
    used = min(count, len(ids) // body)
    firsts = np.linspace(0, len(ids) - body, used).astype(int)
    tokens = np.array([[*start, *ids[at : at + body]] for at in firsts], np.int64)
    if tokens.shape != (count, length):
        notes.append(
            f"the text has {len(ids):,} tokens: {used} sample(s) of {tokens.shape[1]} used, not {count} of {length}."
        )
    facts: Json = {"documents": len(documents), "windows": used, "length": tokens.shape[1], "tokens": tokens.size}
    facts, kinds = facts | {"notes": list(dict.fromkeys(notes))}, None
    if with_kinds:
        by_file = 1 < len(paths) <= _MOST_KINDS
        names = [path.name.partition(".")[0] if by_file else _kind_of(document) for path, document in documents]
        chosen = kept[firsts[:, None] + np.maximum(np.arange(-len(start), body), 0)]
        places = _places(tokenizer, pieces, starts)[chosen] if len(set(names)) > 1 else np.zeros_like(chosen)
        kinds = np.array(names)[np.searchsorted(ends, places, "right")]
    return Samples(tokens, facts, kinds)


def _kind_of(document: Document) -> str:
    return "text" if isinstance(document, str) else "chat"


def _places(tokenizer: Any, pieces: list[str], starts: Array) -> Array:
    """Where each token starts in the text. A tokenizer that does not tell is taken to keep an even pace."""
    found = []
    for piece, start in zip(pieces, starts, strict=True):
        own = tokenizer(piece, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False)
        even = np.linspace(0, len(piece), len(own.input_ids), endpoint=False, dtype=int)
        found.append(start + (np.array(own.offset_mapping, int).reshape(-1, 2)[:, 0] if tokenizer.is_fast else even))
    return np.concatenate(found)


def _token_ids(tokenizer: Any, pieces: list[str]) -> Array:
    encoded = tokenizer(pieces, add_special_tokens=False, truncation=False, padding=False, verbose=False).input_ids
    return np.concatenate([np.array(piece, np.int64) for piece in encoded])


def start_tokens(tokenizer: Any) -> list[int]:
    plain, full = (tokenizer("a", add_special_tokens=added).input_ids for added in (False, True))
    return full[:1] if full[:1] != plain[:1] else []


def _shared(samples: Array, others: Array, run: int = _RUN) -> Array:
    """For each sample, the share of its runs of tokens that the others have too."""
    run = min(run, samples.shape[1], others.shape[1])

    def runs(row: Array) -> list[int]:
        return [hash(row[at : at + run].tobytes()) for at in range(len(row) - run + 1)]

    seen = {own for row in others for own in runs(row)}
    return np.array([np.mean([own in seen for own in runs(row)]) for row in samples])


def shared_fraction(scoring: Array, calibration: Array, run: int = _RUN) -> float:
    return float(_shared(scoring, calibration, run).mean())


def hold_back(samples: Samples, count: int, most_kept: int, used: Array) -> tuple[Samples, Array]:
    """Takes out those that share least with `used`, from all over the text: `count`, or a fifth if the text is short.

    A single sample is on both sides.
    """
    tokens, order = samples.tokens, np.array(spread(len(samples.tokens)))
    count = max(len(tokens) - most_kept, min(count, len(tokens) // 5), 1)
    held = order[_shared(tokens[order], used).argsort(kind="stable")[:count]]
    kept = np.delete(tokens, held, 0) if len(tokens) > 1 else tokens
    return Samples(kept, samples.facts | {"windows": len(kept), "tokens": kept.size}), tokens[held]
