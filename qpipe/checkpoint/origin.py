"""What a source says of itself, for the formats that hold a name and a licence."""

import re
from contextlib import suppress
from pathlib import Path

import yaml

from qpipe.checkpoint.source import Source
from qpipe.config.schema import ModelSettings
from qpipe.support.files import Json

_CARD = "README.md"
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_FIELDS = ("license", "license_name", "license_link", "language", "tags")


def origin_of(source: Source, model: ModelSettings) -> Json:
    """Its name, any Hub id, and its card's fields as lists. Empty for a folder with no card."""
    card = _card_of(source)
    if source.revision:
        return {"name": model.id.rpartition("/")[2], "repository": model.id, **card}
    return card and {"name": model.name, **card}


def _card_of(source: Source) -> Json:
    if _CARD not in source.files:
        return {}
    source.fetch(_CARD)
    return card_fields(source.folder / _CARD)


def card_fields(card: Path) -> Json:
    """A card that cannot be parsed says nothing, as on the Hub."""
    with suppress(OSError, yaml.YAMLError):
        match = _FRONT_MATTER.match(card.read_text("utf-8-sig", "replace"))
        if match and isinstance(fields := yaml.load(match[1], yaml.BaseLoader), dict):  # the language "no" stays text
            listed = {key: own if isinstance(own := fields.get(key), list) else [own] for key in _FIELDS}
            texts = {key: [own for own in items if own and isinstance(own, str)] for key, items in listed.items()}
            return {key: own for key, own in texts.items() if own}
    return {}
