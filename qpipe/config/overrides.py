"""`key=value` words -> typed values.

Hydra's grammar reads numbers, lists and ranges. Text settings are taken as typed, because that grammar refuses
paths with spaces or accents and turns a commit such as 1234e56 into a float.
"""

import itertools
import json
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from qpipe.config.catalog import GROUPS
from qpipe.config.schema import Settings
from qpipe.config.typed import leaves
from qpipe.errors import Findings, refusal

MAX_SWEEP = 10_000
_TYPES = {key: kind for key, kind, _ in leaves(Settings)} | dict.fromkeys(GROUPS, str)
_ITEM = re.compile(r"""\s*('[^']*'|"[^"]*"|\[[^\]]*\]|[^,]*?)\s*(?:,|$)""")


def parse(words: Sequence[str], sweep: bool) -> dict[str, list[Any]]:
    """The values of every key: one each, or in a sweep one or more."""
    findings, choices = Findings(), {}
    for word in words:
        with findings.collect():
            key, equals, text = word.partition("=")
            key = key.lstrip("+")
            if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
                raise refusal(f"{word!r} is not a setting.", "write key=value, as in `qpipe model=smollm2_135m`.")
            if key.startswith("hydra."):
                raise refusal(
                    f"{key} has no effect on qpipe.",
                    "set output= for the folder, QPIPE_CACHE for the cache; hydra.launcher.* goes with -m.",
                )
            choices[key] = _values(key, text, sweep)
            if len(choices[key]) > 1 and not sweep:
                raise refusal(f"{word} lists several values.", "give one value, or run a sweep with `qpipe -m`.")
    findings.raise_problems()
    return choices


def combinations(choices: dict[str, list[Any]]) -> list[dict[str, Any]]:
    count = math.prod(map(len, choices.values()))
    if not 0 < count <= MAX_SWEEP:
        cut = any(len(own) > MAX_SWEEP for own in choices.values())  # a range is not listed to its end
        jobs = f"more than {MAX_SWEEP:,}" if cut else f"{count:,}"
        raise refusal(f"the sweep has {jobs} jobs.", f"list from 1 to {MAX_SWEEP:,} combinations.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def command_of(values: dict[str, Any], flags: Sequence[str] = ()) -> str:
    """The shell command that `parse` reads as these values."""

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return "[" + ",".join(f"'{item}'" if "," in str(item) else str(item) for item in value) + "]"
        if isinstance(value, str):
            return f"'{value}'" if value in ("null", "") or _unquoted(value) != value else value
        return json.dumps(value)

    return shlex.join(["qpipe", *flags, *(f"{key}={text(value)}" for key, value in values.items())])


def flattened(given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under their dotted keys."""
    for key, value in given.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        elif isinstance(value, os.PathLike):
            path = str(Path(value).absolute())
            yield f"{prefix}{key}", path if key == "model" else path.replace("${", "\\${")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def _split(text: str) -> list[str]:
    return [item for item in _ITEM.findall(text) if item]


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _values(key: str, text: str, sweep: bool) -> list[Any]:
    kind = _TYPES.get(key)
    if kind is str:
        listed = sweep or (key in GROUPS and key != "model")  # elsewhere a comma may be part of a path
        items = _split(text) if listed and text else [text]
        return [None if item in ("null", "") else _unquoted(item) for item in items]
    if get_origin(kind) is tuple:
        items = _split(text) if sweep else [text]
        return [_texts(item) for item in items]
    try:
        override = OverridesParser.create().parse_override(f"value={text}")
        if override.is_sweep_override():
            return list(itertools.islice(override.sweep_iterator(), MAX_SWEEP + 1))
        return [override.value()]
    except (HydraException, ValueError, RecursionError):
        return [text]  # the schema then says what the key takes


def _texts(text: str) -> list[str]:
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    return [] if text == "null" else [_unquoted(item) for item in _split(text)]
