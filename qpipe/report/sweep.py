"""A sweep's table, as report.csv and report.html."""

import csv
import io
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from qpipe.report.page import render
from qpipe.report.summary import number
from qpipe.support import units
from qpipe.support.files import Json, write_text

FORMAT_VERSION = 1
HEADINGS = ("build", "status", "size", "KL", "top-1", "tokens/s")
_MARKS = {"report.csv": b"format_version,build,status,", "report.html": b'content="qpipe sweep"'}


@dataclass(frozen=True)
class Row:
    build: str
    status: str
    size_bytes: int | None = None
    kl: float | None = None
    top1: float | None = None
    perplexity: float | None = None
    tokens_per_second: float | None = None
    note: str = ""

    def cells(self) -> list[str]:
        size = units.size(self.size_bytes) if self.size_bytes else "n/a"
        return [
            self.build,
            self.status,
            size,
            number(self.kl),
            number(self.top1, ".1%"),
            number(self.tokens_per_second),
        ]


def report_row(build: str, report: Json, note: str) -> Row:
    verify, modes = report["verify"], (report["benchmark"] or {}).get("modes", {})
    speed = max((mode["tokens_per_second"] for mode in modes.values()), default=None)
    kl, top1, perplexity = (verify.get(name) for name in ("kl", "top1", "perplexity"))
    return Row(build, verify["status"], report["size_bytes"] or None, kl, top1, perplexity, speed, note)


def foreign_reports(folder: Path) -> list[Path]:
    """Files with the names of a sweep's reports that no sweep wrote."""

    def is_own(path: Path, mark: bytes) -> bool:
        with path.open("rb") as file:
            return mark in file.read(512)

    named = {folder / name: mark for name, mark in _MARKS.items() if (folder / name).exists()}
    return [path for path, mark in named.items() if not (path.is_file() and is_own(path, mark))]


def write_sweep_reports(folder: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["format_version", *(item.name for item in fields(Row))])
    table.writerows([FORMAT_VERSION, *map(_inert, astuple(row))] for row in rows)
    write_text(folder / "report.csv", text.getvalue())
    write_text(folder / "report.html", render("sweep.html", headings=HEADINGS, rows=rows))


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value
