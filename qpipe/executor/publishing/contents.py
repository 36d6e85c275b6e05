"""Every file of a repository."""

from pathlib import Path

from qpipe.errors import refusal
from qpipe.executor.publishing.builds import Build
from qpipe.executor.publishing.card import repository_card
from qpipe.executor.publishing.lineage import Lineage
from qpipe.executor.publishing.privacy import check_private, cleaned
from qpipe.report.folder import CARD, MODEL
from qpipe.targets.ollama.server import MODELFILE

Contents = dict[str, Path | bytes]


def _content(build: Build, file: str) -> Path | bytes:
    path = build.folder / MODEL / file
    if file == MODELFILE:
        return path.read_bytes().replace(b"FROM ./model.gguf", f"FROM ./{build.names['model.gguf']}".encode(), 1)
    return cleaned(path)


def contents_of(repository: str, builds: list[Build], lineage: Lineage) -> Contents:
    """The card is last."""
    files, hashes = dict[str, Path | bytes](lineage.licence_files), dict[str, str]()
    for build in builds:
        for file, name in build.names.items():
            if hashes.setdefault(name, md5 := build.report["files"][file]["md5"]) != md5:
                raise refusal(f"two of the builds have a different {name}.", "name the builds to publish.")
            files[name] = _content(build, file)
    files[CARD] = repository_card(repository, builds, lineage).encode()
    local = [path for own in builds for path in (own.folder.absolute(), *own.report.get("paths", {}).values())]
    check_private(files, local)
    return files
