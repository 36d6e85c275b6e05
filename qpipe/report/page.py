"""report.html, for one build or for many: one file, no script, every value escaped."""

import os
from collections.abc import Sequence
from pathlib import Path

import jinja2

from qpipe.evaluate import grades
from qpipe.evaluate.behaviour import MISSES
from qpipe.report import charts, figures, summary, verdict
from qpipe.report.choosing import picks_of
from qpipe.report.points import Point, comparable
from qpipe.report.solver import choices
from qpipe.report.table import HEADINGS, table_rows
from qpipe.support import units
from qpipe.support.files import Json


def render(template: str, title: str, points: Sequence[Point], folder: Path | None = None) -> str:
    """Links to the builds' own pages are from `folder`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.globals |= {
        own.__name__.rpartition(".")[2]: own for own in (charts, figures, grades, summary, units, verdict)
    }
    pages.globals |= {"choices": choices, "misses": MISSES, "picks_of": picks_of}
    return pages.get_template(template).render(
        title=title,
        points=points,
        numbers={point: number for number, point in enumerate(points, 1)},
        links={own: os.path.relpath(own.folder / "report.html", folder) for own in points if own.folder and own.size},
        headings=HEADINGS,
        rows=table_rows(points),
        groups=comparable(points),
        error_range=charts.error_range(points),
    )


def build_page(report: Json) -> str:
    point = Point(report["name"], report["verify"]["status"], command=report.get("command", ""), report=report)
    return render("build.html", report["name"], [point])
