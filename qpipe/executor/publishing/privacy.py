"""Keeps this machine's paths, and tokens, out of a repository."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from qpipe.checkpoint.gguf.header import read_gguf
from qpipe.checkpoint.source import TOKENIZER_FILES
from qpipe.errors import refusal
from qpipe.support.environment import cache_folder
from qpipe.support.files import Json, read_json

PLACEHOLDERS = {
    "model.id": "SOURCE_FOLDER",
    "model.base": "BASE_FOLDER",
    "calib.source": "CALIBRATION_TEXT",
    "verify.source": "SCORING_TEXT",
    "quant.imatrix": "IMATRIX_FILE",
}
_PATH_KEY = re.compile("(.*name_or_path|.*_file|cache_dir)")  # transformers saves where it loaded from
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")
_NOT_PROSE = (
    ".safetensors",
    ".bin",
    ".pdf",
    *(own for own in TOKENIZER_FILES if "config" not in own and "chat" not in own),
)


def public_report(report: Json) -> Json:
    """With a placeholder for each local input."""
    own = json.loads(json.dumps(report))
    for key, path in report.get("paths", {}).items():
        group, name = key.split(".")
        own["settings"][group][name] = PLACEHOLDERS[key]
        own["notes"] = [note.replace(path, PLACEHOLDERS[key]) for note in own["notes"]]
    for key in ("tasks", "task_limit", "min_recovery"):  # they can name local files, and do not change the build
        own["settings"]["verify"].pop(key, None)
    if "text" in own["verify"]:
        own["verify"]["text"]["source"] = re.sub(
            "^default$", "qpipe's scoring text", own["settings"]["verify"]["source"]
        )
    return own


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and ("/" in value or "\\" in value) and not _HUB_ID.fullmatch(value)


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_paths(own) for key, own in value.items() if not (_PATH_KEY.fullmatch(key) and _is_path(own))}


def cleaned(path: Path) -> Path | bytes:
    """A config file less the keys that hold a path. No loader needs them."""
    if not path.name.endswith("config.json") or (kept := _without_paths(own := read_json(path))) == own:
        return path
    return (json.dumps(kept, indent=2, ensure_ascii=False) + "\n").encode()


def _prose(name: str, content: Path | bytes) -> str:
    """A vocabulary can hold any path as a token, so none is searched."""
    if isinstance(content, bytes):
        return content.decode("utf-8", "replace")
    if name.endswith(".gguf"):
        with content.open("rb") as file:
            keys = read_gguf(file, name, str(content), ()).metadata
        return "\n".join(str(own) for key, own in keys.items() if not key.startswith("tokenizer.ggml."))
    return "" if name.endswith(_NOT_PROSE) else content.read_text("utf-8", "replace")


def check_private(files: dict[str, Path | bytes], local: Iterable[str | Path]) -> None:
    folders = [*(str(own) for own in (*local, cache_folder()) if len(Path(own).parts) > 2), f"{Path.home()}/"]
    paths = re.compile("|".join(rf"(?<![\w.-]){re.escape(own)}" for own in folders if own != "//"))
    token, fix = get_token(), "take it out of the source's file, and build again."
    for name, content in files.items():
        text = _prose(name, content)
        if _TOKEN.search(text) or (token and token in text):
            raise refusal(f"{name} holds an access token.", fix)
        if match := paths.search(text):
            raise refusal(f"{name} holds a path of this machine: {match[0]}.", fix)
