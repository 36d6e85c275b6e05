"""A build's settings for rotary positions against its source's. A wrong scale hardly shows on a short text."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from qpipe.support.files import Json, read_json


def _flat(settings: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, own in settings.items():
        if isinstance(own, dict):
            yield from _flat(own, f"{prefix}{key}.")
        elif own is not None and key != "type":  # which is rope_type's older name
            yield prefix + key, own


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_same, first, second))
    are_numbers = all(isinstance(own, int | float) for own in (first, second))
    return math.isclose(first, second, rel_tol=1e-4) if are_numbers else first == second


def difference(wanted: Json, found: Json) -> str:
    """In words; empty if there is none."""
    listed = [
        f"{key} is {found.get(key, 'not set')!s:.40}, and the source's {wanted.get(key, 'is not set')!s:.40}"
        for key in sorted({*wanted, *found})
        if not _is_same(wanted.get(key), found.get(key))
    ]
    return f"its rotary positions are not the source's: {'; '.join(listed)}." if listed else ""


def _rope_of(config: Json) -> Json:
    """As transformers reads them, whichever of its releases wrote them."""
    from transformers import AutoConfig

    own = AutoConfig.for_model(**{key: own for key, own in config.items() if key != "quantization_config"})
    found = dict(_flat(getattr(own.get_text_config(), "rope_parameters", None) or {}))
    return {key: own for key, own in found.items() if not (key.endswith("partial_rotary_factor") and own == 1)}


def config_difference(build: Path, source: Json) -> str:
    """Empty too if transformers cannot read both configs as one type."""
    with suppress(Exception):  # a config's class can raise anything
        if (config := read_json(build / "config.json"))["model_type"] == source["model_type"]:
            return difference(_rope_of(source), _rope_of(config))
    return ""
