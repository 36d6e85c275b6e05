"""The builds that go into one repository."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qpipe.errors import refusal, some_of
from qpipe.executor.reproduce import build_folder
from qpipe.report.folder import MODEL, read_report
from qpipe.support.files import Json, files_in
from qpipe.support.hashing import file_hash
from qpipe.targets import target_class
from qpipe.targets.base import Target


@dataclass(frozen=True)
class Build:
    folder: Path
    report: Json
    label: str  # empty for a format that has a repository to itself
    names: dict[str, str]  # of its files there

    @property
    def target(self) -> type[Target]:
        return target_class(self.report["settings"]["target"]["format"])


def _read(given: Path, stem: str) -> Build:
    folder, report = build_folder(given)
    model, listed = folder / MODEL, {name: own["md5"] for name, own in report["files"].items()}
    if changed := [
        name for name, md5 in listed.items() if name not in files_in(model) or file_hash(model / name, "md5") != md5
    ]:
        cause = f"{folder} is not the build that its report describes: {some_of(changed)} changed."
        raise refusal(cause, "run the build's command again.")
    label, names = target_class(report["settings"]["target"]["format"]).published_names(model, report, stem)
    return Build(folder, report, label, {name: names.get(name, name) for name in listed})


def _has_failed(report: Json) -> bool:
    return report["verify"]["passed"] is False


def _of_sweep(folder: Path, stem: str, notes: list[str]) -> list[Build]:
    """Those that can share a repository."""
    found = [_read(own, stem) for own in sorted(folder.iterdir()) if read_report(own)]
    sound = [own for own in found if not _has_failed(own.report)]
    kept = [own for own in sound if own.label] or sound or found[:1]
    for own in (own for own in found if own not in kept):
        reason = "it failed verification" if _has_failed(own.report) else "its format needs a repository of its own"
        notes.append(f"{own.folder.name} is left out: {reason}.")
    return kept


def find_builds(paths: Sequence[Path], stem: str, notes: list[str]) -> list[Build]:
    """Each path is a build or a sweep. Smallest first."""
    found: dict[Path, Build] = {}
    for path in paths:
        inside = _of_sweep(path, stem, notes) if path.is_dir() and not read_report(path) else []
        found |= {own.folder.resolve(): own for own in inside or [_read(path, stem)]}
    builds, fix = sorted(found.values(), key=lambda own: own.report["size_bytes"]), "name the builds to publish."
    if failed := [own for own in builds if _has_failed(own.report)]:
        cause = f"{failed[0].folder} failed verification, so it is not published."
        raise refusal(cause, "see its report.html; build it again with a finer recipe.")
    for at, own in enumerate(builds):
        for other in builds[:at]:
            both = f"{other.folder.name} and {own.folder.name}"
            if not (own.label and other.label):
                raise refusal(f"{both} cannot share a repository: only GGUF builds can.", "name one of them.")
            if own.report["source"]["sha256"] != other.report["source"]["sha256"]:
                raise refusal(f"{both} are of different models.", fix)
            if own.label == other.label:
                raise refusal(f"{both} are both {own.label}, and would have one file name.", fix)
    notes += [
        f"{own.folder.name} has not been verified, and its card says so."
        for own in builds
        if own.report["verify"]["passed"] is None
    ]
    return builds
