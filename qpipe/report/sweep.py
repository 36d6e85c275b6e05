"""A sweep's or a comparison's report.csv and report.html."""

import csv
import io
from pathlib import Path

from qpipe.report.choosing import standings
from qpipe.report.page import render
from qpipe.report.points import Point, fronts_of
from qpipe.support.files import write_text

FORMAT_VERSION = 1
_COLUMNS = (
    *("format_version", "build", "status", "size_bytes", "kl", "top1", "perplexity", "tokens_per_second", "timed_in"),
    *("note", "pareto", "runtime", "command", "grade", "kl_low", "kl_high", "rank", "recommended", "same_kl_as"),
)
_MARKS = {"report.csv": b"format_version,build,status,", "report.html": b'content="qpipe sweep"'}


def foreign_reports(folder: Path) -> list[Path]:
    """Files with the names of a sweep's reports that no sweep wrote."""

    def is_own(path: Path, mark: bytes) -> bool:
        with path.open("rb") as file:
            return mark in file.read(512)

    named = {folder / name: mark for name, mark in _MARKS.items() if (folder / name).exists()}
    return [path for path, mark in named.items() if not (path.is_file() and is_own(path, mark))]


def write_sweep_reports(folder: Path, points: list[Point], title: str) -> None:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(_COLUMNS)
    for (own, fronts), standing in zip(fronts_of(points).items(), standings(points).values(), strict=True):
        figures = (own.size, *map(own.score, ("kl", "top1", "perplexity")), *own.fastest)
        row = (FORMAT_VERSION, own.name, own.status, *figures, own.note, fronts, own.score("runtime"), own.command)
        same = "; ".join(other.name for other in standing.same_error)
        graded = (own.grade, *(own.score("kl_interval") or (None, None)), standing.rank, standing.picked, same)
        table.writerow(map(_inert, (*row, *graded)))
    write_text(folder / "report.csv", text.getvalue())
    write_text(folder / "report.html", render("sweep.html", title, points, folder))


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value
