"""The words of the commands that take existing builds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qpipe.config import overrides
from qpipe.config.catalog import Catalog
from qpipe.config.compose import compose
from qpipe.config.mapping import Mapping
from qpipe.config.schema import Settings
from qpipe.errors import refusal
from qpipe.executor.compare import Candidate
from qpipe.executor.reproduce import check_present, mappings_of, settings_of

_SOURCE_KEYS, _OTHER_KEYS = ("model", "arch"), ("verify", "benchmark", "threads")


def paths_and_values(words: Sequence[str], command: str, more: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """`more` are the keys that it takes besides those of the source and of the measuring."""
    paths = [word for word in words if "=" not in word or Path(word).exists() or "/" in word.partition("=")[0]]
    (values,) = overrides.combinations(overrides.parse([word for word in words if word not in paths], False))
    if others := [key for key in values if key.partition(".")[0] not in (*_SOURCE_KEYS, *_OTHER_KEYS, *more)]:
        raise refusal(f"`qpipe {command}` does not take {others[0]}.", f"see `qpipe {command} --help`.")
    if not paths:
        raise refusal("no build is named.", f"see `qpipe {command} --help`.")
    return paths, values


def names_source(values: dict[str, Any]) -> bool:
    return any(key.partition(".")[0] in _SOURCE_KEYS for key in values)


def settings_for(
    candidates: list[Candidate], values: dict[str, Any], catalog: Catalog
) -> tuple[Settings, list[Mapping]]:
    """The first qpipe build's source, text and timing, with what the command changes."""
    first = next((own.report for own in sorted(candidates, key=lambda own: not own.is_scored) if own.report), None)
    has_source, mappings = names_source(values), mappings_of(first or {}, catalog.mappings())
    if first is None and not has_source:
        raise refusal(f"{candidates[0].name} does not say what it was made from.", "add model= with its float source.")
    if first is None:
        return compose(values, catalog), mappings
    needed = ("verify.source", *(() if has_source else ("model.id", "model.base")))
    check_present(first, (key for key in needed if key not in values))
    whole = first | {"settings": {"quant": {}, "target": {"format": ""}} | first["settings"]}
    own = settings_of(whole, {key: value for key, value in values.items() if key.partition(".")[0] in _OTHER_KEYS})
    own = replace(own, remote=None, max_memory=None)
    if not has_source:
        return own, mappings
    source = compose(values, catalog)
    return replace(own, model=source.model, arch=source.arch), mappings
