"""Existing builds as points of one report. A verdict on the same source and text is used; other builds are measured."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from qpipe.config.mapping import Mapping
from qpipe.config.schema import Settings, VerifySettings
from qpipe.config.typed import build
from qpipe.errors import QpipeError, Refusal, refusal
from qpipe.executor.audit import Auditor, auditing, listed_files, target_for
from qpipe.plan.keys import text_inputs
from qpipe.plan.planner import plan_source
from qpipe.report.folder import AUDITOR, MODEL, read_report
from qpipe.report.points import Point
from qpipe.support.files import Json, files_in
from qpipe.support.hashing import file_hash

_CHANGED = "its files have changed since its report was written"
_FORMATS = "name OpenVINO, GGUF, GPTQ, AWQ, compressed-tensors or MLX builds."


@dataclass(frozen=True)
class Candidate:
    name: str
    build: Path  # what a runtime loads
    report: Json | None = None  # if qpipe made it or verified it, and it is unchanged
    note: str = ""
    folder: Path | None = None  # of that report

    @property
    def is_scored(self) -> bool:
        return self.report is not None and self.report["verify"]["passed"] is not None

    def as_reported(self) -> Point:
        assert self.report is not None
        status, command = self.report["verify"]["status"], self.report.get("command", "")
        return Point(self.name, status, self.note, command, self.report, self.folder)


def find_builds(paths: Sequence[str]) -> list[Candidate]:
    """Each path is a build's folder or file, an output of qpipe's or of `qpipe verify`, or a folder of those."""
    found: dict[Path, Candidate] = {}
    for given in paths:
        path = Path(given).expanduser().absolute()
        path = path.parent if path.name == MODEL and read_report(path.parent) else path
        if not path.exists():
            raise refusal(
                f"{given} does not exist.", "name a build's folder or a GGUF file; download a Hub build first."
            )
        inner = [own for own in sorted(path.glob("*/")) if _has_report(own)]
        if _has_report(path) or (inner and not target_for(path)):
            found |= {
                own: (_own if read_report(own) else _verified)(own) for own in ([path] if _has_report(path) else inner)
            }
        elif target_for(path):
            found[path] = Candidate(path.parent.name if path.name == MODEL else path.name, path)
        else:
            raise refusal(f"{given} is no build that qpipe can run.", _FORMATS)
    names = [own.name for own in found.values()]
    return [
        replace(own, name=os.path.relpath(path)) if names.count(own.name) > 1 else own for path, own in found.items()
    ]


def _has_report(folder: Path) -> bool:
    return bool(read_report(folder) or read_report(folder, AUDITOR))


def _own(folder: Path) -> Candidate:
    report, model = read_report(folder) or {}, folder / MODEL
    if {name: file_hash(model / name, "md5") for name in files_in(model)} == {
        name: own["md5"] for name, own in report.get("files", {}).items()
    }:
        return Candidate(folder.name, model, report, folder=folder)
    return Candidate(folder.name, model, None, _CHANGED)


def _verified(folder: Path) -> Candidate:
    report = read_report(folder, AUDITOR) or {}
    if listed_files(path := Path(report["build"])) == report["files"]:
        return Candidate(report["name"], path, report, folder=folder)
    return Candidate(report["name"], path, None, _CHANGED)


def measure(
    candidates: list[Candidate],
    settings: Settings,
    mappings: Sequence[Mapping],
    insists: bool,
    show: Callable[[str], None],
) -> Iterator[Point]:
    """Against the source and text of `settings`. Unless it `insists`, a build of another source keeps its report."""
    with auditing(plan := plan_source(settings, mappings)) as auditor:
        files, source = text_inputs(plan.scoring)["files"], auditor.loaded["source"]["sha256"]
        for own in candidates:
            is_other = own.report is not None and own.report["source"]["sha256"] != source
            if (is_other and not insists) or (
                own.report and own.is_scored and not is_other and _is_as_asked(own.report, settings.verify, files)
            ):
                yield own.as_reported()
                continue
            show(f"measuring {own.name}")
            try:
                yield _measured(own, auditor)
            except QpipeError as error:
                status = "refused" if isinstance(error, Refusal) else "error"
                yield Point(own.name, status, f"{error.problems[0].cause} To fix it: {error.problems[0].fix}")


def _is_as_asked(report: Json, asked: VerifySettings, files: list[Json]) -> bool:
    """A limit that is not given now does not count."""
    then, now = asdict(build(VerifySettings, report["settings"]["verify"])), asdict(asked)
    given = [key for key in ("max_kl", "tasks", "task_limit", "min_recovery") if now[key] not in (None, ())]
    keys = ["column", "samples", "seq_len", *given]
    is_graded = "grade" in report["verify"]
    return is_graded and report["verify"]["text"]["files"] == files and all(then[key] == now[key] for key in keys)


def _measured(own: Candidate, auditor: Auditor) -> Point:
    found = auditor.measure(own.name, own.build)
    report = found | (own.report or {}) | {key: found[key] for key in ("source", "settings", "verify", "benchmark")}
    has_failed = own.report is not None and own.report["verify"]["passed"] is False
    notes = [
        own.note,
        *found["verify"]["behaviour"]["faults"],
        *(note for note in found["notes"] if "WARNING" not in note),
    ]
    status, command = "failed" if has_failed else "scored", str(report.get("command", ""))
    return Point(own.name, status, "; ".join(filter(None, notes)), command, report, own.folder)
