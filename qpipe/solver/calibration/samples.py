"""Documents -> evenly spaced samples of tokens. Rows are joined end to end, so nothing is padded or left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.errors import refusal, some_of
from qpipe.solver.calibration.documents import read_documents
from qpipe.solver.calibration.rendering import rendered
from qpipe.support.files import Json
from qpipe.support.spacing import spread

_WHOLE_TEXT_CHARACTERS, _WHOLE_TEXT_BYTES = 4_000_000, 4_400_000  # past either, only stretches are tokenized
_RUN = 32  # tokens in a row: two texts that share so many overlap
_PIECES_AT_ONCE = 64
_STRETCH_CHARACTERS_A_TOKEN = 16


@dataclass(frozen=True)
class Samples:
    tokens: Array  # int64 [count, length]
    facts: Json


def cut_samples(
    paths: Sequence[Path], tokenizer: Any, count: int, length: int, column: str | None = None, vocab: int | None = None
) -> Samples:
    """Up to `count` samples that do not overlap. Each starts with one BOS, if the tokenizer adds one.

    `vocab` is the number of tokens that the model can read.
    """
    start, notes = start_tokens(tokenizer), list[str]()
    documents = [document for path in paths for document in read_documents(path, column, notes)]
    text = "\n\n".join(rendered(document, tokenizer, notes) for document in documents)
    stretch = length * _STRETCH_CHARACTERS_A_TOKEN
    pieces = [text]
    is_long = len(text) > _WHOLE_TEXT_CHARACTERS or len(text.encode()) > _WHOLE_TEXT_BYTES
    if is_long and len(text) > 2 * count * stretch:
        pieces = [text[at : at + stretch] for at in np.linspace(0, len(text) - stretch, count).astype(int)]
    runs = range(0, len(pieces), _PIECES_AT_ONCE)
    ids = np.concatenate([_token_ids(tokenizer, pieces[at : at + _PIECES_AT_ONCE]) for at in runs])
    if vocab and len(spare := np.unique(ids[ids >= vocab])):
        notes.append(
            f"{some_of(tokenizer.convert_ids_to_tokens(spare.tolist()))} is left out: the model cannot read it."
        )
        ids = ids[ids < vocab]
    if start:
        ids = ids[ids != start[0]]
    body = min(length - len(start), len(ids))
    if body + len(start) < 2 or body < 1:
        raise refusal(f"{paths[0]} gives {len(ids)} token(s), too few to use.", "name a file with more text in it.")
    used = min(count, len(ids) // body)
    rows = [[*start, *ids[at : at + body]] for at in np.linspace(0, len(ids) - body, used).astype(int)]
    tokens = np.array(rows, np.int64)
    if tokens.shape != (count, length):
        notes.append(
            f"the text has {len(ids):,} tokens: {used} sample(s) of {tokens.shape[1]} used, not {count} of {length}."
        )
    facts = {"documents": len(documents), "windows": used, "length": tokens.shape[1], "tokens": tokens.size}
    return Samples(tokens, facts | {"notes": list(dict.fromkeys(notes))})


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
