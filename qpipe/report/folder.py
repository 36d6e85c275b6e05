"""The layout of a delivered build, and how to tell one from a user's files."""

from pathlib import Path

from qpipe.errors import QpipeError
from qpipe.support.files import Json, check_version, files_in, read_json

FORMAT_VERSION = 1
PRODUCER, AUDITOR = "qpipe", "qpipe verify"
MODEL, REPORT, PAGE, CARD = "model", "report.json", "report.html", "README.md"
PARTIAL = ".qpipe-partial"  # a delivery in progress, or one that was killed


def read_report(output: Path, producer: str = PRODUCER) -> Json | None:
    """None unless the folder is a qpipe build's, or has a report of that other producer."""
    try:
        report = read_json(output / REPORT)
    except QpipeError:
        return None
    return check_version(report, FORMAT_VERSION, output / REPORT) if report.get("producer") == producer else None


def folder_of(report: Json, output: Path) -> Path:
    """Where a build that was made for `output` is."""
    return output.with_name(f"{output.name}-failed") if report.get("set_aside") else output


def foreign_files(output: Path) -> list[str]:
    """The files in an output folder that no qpipe report there lists."""
    if not output.is_dir():
        return []
    own: set[str] = set()
    for path in (output / REPORT, output / PARTIAL / REPORT, output / PARTIAL / f"old-{REPORT}"):
        try:
            report = read_json(path)
        except QpipeError:
            continue
        if report.get("producer") == PRODUCER and isinstance(report.get("files"), dict):
            own |= {
                PAGE,
                CARD,
                *(f"{MODEL}/{name}" for name in report["files"]),
                *([REPORT] if path.parent == output else []),
            }
    found: list[str] = []
    for path in sorted(output.iterdir()):
        if path.name == MODEL and path.is_dir() and not path.is_symlink():
            found += [f"{MODEL}/{name}" for name in files_in(path)]
        elif path.name != PARTIAL:
            found.append(path.name)
    return [name for name in found if name not in own]
