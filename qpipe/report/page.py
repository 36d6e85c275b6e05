"""report.html: one file, no script, every value escaped."""

from pathlib import Path
from typing import Any

import jinja2

from qpipe.report.solver import choices
from qpipe.report.summary import summary_rows, verdict_problems
from qpipe.support.files import Json


def render(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return pages.get_template(template).render(**values)


def build_page(report: Json) -> str:
    return render(
        "build.html", report=report, rows=summary_rows(report), problems=verdict_problems(report), choices=choices
    )
