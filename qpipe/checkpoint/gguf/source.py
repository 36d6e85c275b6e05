"""A GGUF file, whole or split, as a source."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from qpipe.checkpoint.gguf.header import Header, read_gguf
from qpipe.checkpoint.gguf.side_files import ROPE_TENSORS, config_of, tokenizer_files
from qpipe.checkpoint.source import SIDE_FILES, Source
from qpipe.checkpoint.tensors import TensorInfo
from qpipe.errors import Findings, Refusal, nearest, refusal, some_of
from qpipe.support.code import code_hash
from qpipe.support.environment import cache_folder
from qpipe.support.files import read_json, write_json
from qpipe.support.hashing import digest

_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf$")
_FETCH_AGAIN = "fetch all the parts again, from one release."


def _parts(file: str) -> list[str]:
    match = _SHARD.fullmatch(file)
    return [f"{match[1]}-{n + 1:05}-of-{match[3]}.gguf" for n in range(int(match[3]))] if match else [file]


def models_among(files: Collection[str]) -> list[str]:
    """Each model's first file."""
    return sorted(
        {
            first
            for name in files
            if name.endswith(".gguf") and not _NOT_A_MODEL.search(name)
            for first in _parts(name)[:1]
        }
    )


class GgufSource(Source):
    """A folder in the cache, with links to the parts and the side files that their metadata stands for."""

    def __init__(self, place: Source, chosen: str | None) -> None:
        models = models_among(place.files)
        if chosen and chosen not in place.files:
            fix = f"did you mean {nearest(chosen, models)}?" if models else "name a place that has GGUF files."
            raise refusal(f"{place.label} has no file {chosen}.", fix)
        if not chosen and len(models) > 1:
            raise refusal(f"{place.label} has several models: {some_of(models, 8)}.", f"add model.file={models[0]}.")
        self._place, self.weight_files = place, _parts(chosen or models[0]) or [str(chosen)]
        self.label, self.revision = f"{self.weight_files[0]} in {place.label}", place.revision
        self._headers = _read_parts(place, self.weight_files)
        metadata = self._headers[self.weight_files[0]].metadata
        tensors = {name: info for header in self._headers.values() for name, info in header.tensors.items()}
        try:
            config = config_of(metadata, tensors, self._values)
            key = digest([code_hash(__name__), str(place.folder), self.weight_files, metadata, config])
            self.folder = cache_folder() / "sources" / key
            if not _has_side_files(self.folder):
                for name, content in (tokenizer_files(metadata) | {"config.json": config}).items():
                    write_json(self.folder / name, content)
        except (LookupError, TypeError, ValueError, StopIteration) as error:
            cause = f"{self.label} is not a whole language model: its metadata lacks {error}, or has it damaged."
            raise refusal(cause, "name the model's own file, or fetch it again.") from None
        for name in self.weight_files:
            with suppress(FileExistsError):
                (self.folder / name).symlink_to(place.folder / name)
        self.files = {*self.weight_files, *(name for name in SIDE_FILES if (self.folder / name).exists())}

    @property
    def places(self) -> list[Path]:
        return [self._place.folder]

    @property
    def parts(self) -> list[Source]:
        return [self._place]

    def header(self, file: str) -> dict[str, TensorInfo]:
        return {name: info for name, info in self._headers[file].tensors.items() if name not in ROPE_TENSORS}

    def fetch(self, file: str) -> None:
        self._place.fetch(file)

    def _values(self, info: TensorInfo) -> list[float]:
        if info.dtype != "F32" or info.size > 2**16:
            raise ValueError("rope factors in F32")
        with self._place.open(info.file) as file:
            file.seek(info.offset)
            return np.frombuffer(file.read(info.size), "<f4").tolist()


def _has_side_files(folder: Path) -> bool:
    """Undamaged ones, from an earlier run."""
    with suppress(Refusal):
        return all(map(read_json, [*folder.glob("*.json"), folder / "config.json"]))
    return False


def _read_parts(place: Source, names: list[str]) -> dict[str, Header]:
    findings, headers, owners = Findings(), dict[str, Header](), dict[str, str]()
    if absent := [name for name in names if name not in place.files]:
        findings.refuse(
            f"{place.label} lacks {some_of(absent, 6)} of the model's parts.", "download the missing files."
        )
    for number, name in enumerate(names):
        if name in absent:
            continue
        with findings.collect(), place.open(name) as file:
            header = headers[name] = read_gguf(file, name, f"{name} in {place.label}")
            first, own = next(iter(headers.values())).metadata, header.metadata
            place_in_set = own.get("split.no", 0), own.get("split.count") or 1
            if place_in_set != (number, len(names)):
                cause = f"{name} is part {place_in_set[0] + 1} of {place_in_set[1]} by its header, unlike its name."
                findings.refuse(cause, f"give the parts their original names, or {_FETCH_AGAIN}")
            elif any(
                own[key] != first.get(key, own[key])
                for key in ("split.tensors.count", "general.file_type")
                if key in own
            ):
                findings.refuse(f"{name} belongs to another set of parts than {next(iter(headers))}.", _FETCH_AGAIN)
            elif twice := sorted(header.tensors.keys() & owners.keys()):
                findings.refuse(f"{name} has {some_of(twice)}, and so has {owners[twice[0]]}.", _FETCH_AGAIN)
            owners |= dict.fromkeys(header.tensors, name)
    findings.raise_problems()
    if (promised := headers[names[0]].metadata.get("split.tensors.count", len(owners))) != len(owners):
        raise refusal(f"{names[0]} promises {promised} tensors, and {some_of(names)} have {len(owners)}.", _FETCH_AGAIN)
    return headers
