"""What a build's source says of itself: its place on the Hub, its licence and its licence files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qpipe.checkpoint.hub import Repository
from qpipe.checkpoint.locate import locate
from qpipe.checkpoint.origin import card_fields
from qpipe.checkpoint.source import Source
from qpipe.errors import refusal
from qpipe.executor.reproduce import check_present, settings_of
from qpipe.report.folder import CARD
from qpipe.support.files import Json
from qpipe.support.hashing import file_hash

_LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Lineage:
    front: Json  # the card's keys
    licence_files: dict[str, Path]
    model: Json  # the settings of `model` that find the source on the Hub; none for a local one


def _terms(part: Source, top: Path | None) -> dict[str, Path]:
    """`top` is a local folder that has the model in a subfolder."""
    found = (Source(top).terms() if top else {}) | part.terms()
    if part.repository and not isinstance(part, Repository) and CARD not in found:
        cause = f"the licence of {part.repository} cannot be read: the Hub is out of reach, and its card is not cached."
        raise refusal(cause, "check the network, and unset HF_HUB_OFFLINE.")
    return found


def lineage_of(report: Json, changes: dict[str, Any], notes: list[str]) -> Lineage:
    """`changes` say where the source is now."""
    check_present(report, (key for key in ("model.id", "model.base") if key not in changes))
    model = settings_of(report, changes).model
    source, config = locate(model), "config.json"
    if file_hash(source.folder / config) != report["source"]["sha256"].get(config) and changes:
        raise refusal(f"{source.label} is not the build's source: {config} differs.", "give the original as model=.")
    parts, top = source.parts, Path(model.id).expanduser()
    fields, files = dict[str, list[str]](), dict[str, Path]()
    for part in parts:  # an adapter's word wins, and its base's files are kept too
        terms = _terms(part, top if model.subfolder and part is parts[0] and top.is_dir() else None)
        own = card_fields(terms[CARD]) if CARD in terms else {}
        fields = {
            key: value for key, value in own.items() if key not in _LICENCE_KEYS or "license" not in fields
        } | fields
        for name, path in ((name, path) for name, path in terms.items() if name.upper() != CARD.upper()):
            files[f"BASE_MODEL_{name}" if name in files else name] = path
    if "license" not in fields:
        notes.append("the source's card states no licence, so neither does this one.")
    front: Json = {key: said[0] if len(said) == 1 else said for key in _LICENCE_KEYS if (said := fields.get(key))}
    front |= {"language": fields["language"]} if "language" in fields else {}
    if on_hub := next((part for part in parts if part.repository), None):
        front |= {
            "base_model": on_hub.repository,
            "base_model_relation": "quantized" if on_hub is parts[0] else "finetune",
        }
    else:
        notes.append(
            "the source is a local folder, so the card names no base model. Add model=OWNER/NAME if it has one."
        )
    return Lineage(front, files, {"id": model.id, "revision": parts[0].revision} if parts[0].repository else {})
