"""DVC's cache as files: objects named by their MD5, and the run entries that list a stage's output."""

import json
import re
from pathlib import Path

import yaml

from qpipe.support.environment import cache_folder


def dvc_cache() -> Path:
    return cache_folder() / "dvc"


def object_name(md5: str) -> str:
    """Its place in a cache or a remote."""
    if not re.fullmatch(r"[0-9a-f]{32}(\.dir)?", md5):
        raise ValueError(f"{md5!r} is no hash")
    return f"files/md5/{md5[:2]}/{md5[2:]}"


def listing_of(entry: bytes) -> str | None:
    """The hash of the output's list of files; None for another program's entry. Damage raises a ValueError."""
    try:
        run = yaml.safe_load(entry)
        return run["outs"][0]["md5"] if run["cmd"].startswith("qpipe stage ") else None
    except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        raise ValueError("a damaged run entry") from error


def listed_in(listing: str) -> list[str]:
    """The hashes of the files, from a list that is in the cache."""
    return [item["md5"] for item in json.loads((dvc_cache() / object_name(listing)).read_bytes())]
