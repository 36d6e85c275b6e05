"""Runs one plan to its end."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING

from qpipe.executor import preflight
from qpipe.executor.collect import collect_report
from qpipe.executor.delivery import deliver
from qpipe.executor.folder import JobFolder, new_job
from qpipe.executor.job import write_job
from qpipe.plan.keys import finished_marks
from qpipe.plan.output import check_same_source
from qpipe.plan.types import Plan
from qpipe.report.folder import read_report
from qpipe.support import progress
from qpipe.support.files import Json, read_json, write_text
from qpipe.support.quiet import working

if TYPE_CHECKING:
    from qpipe.executor.remote import Remote


def execute(plan: Plan) -> Json:
    """Run or restore the stages, deliver the build if there is one, and return the report."""

    def check(inputs: dict[str, Json]) -> None:
        if "export" in inputs:
            hashes = inputs["load"]["manifest"]["files"]
            check_same_source(plan.output, read_report(plan.output) or {}, asdict(plan.settings), hashes)

    with computed(plan, check) as (job, report):
        if "export" in report["stages"]:
            progress.begin("delivering the build")
            deliver(job, report, plan.output)
    return report


def _remote(url: str) -> "Remote":
    from qpipe.executor.remote import Remote

    return Remote(url)


@contextmanager
def computed(
    plan: Plan, check: Callable[[dict[str, Json]], None] | None = None, tries_target: bool = True
) -> Iterator[tuple[JobFolder, Json]]:
    """A job with its stages' outputs, and its report. `check` may refuse the stages' inputs before any of them runs."""
    seconds: dict[str, float] = {}
    first_slow = "calibrate" if plan.needs == "statistics" else "quantize"
    remote = _remote(plan.settings.remote) if plan.settings.remote else None
    with new_job() as job:
        with preflight.started(plan, job) if tries_target else nullcontext(list[str]) as tried:
            from qpipe.executor.dvc_job import DvcJob  # DVC takes a second to import, which `until=plan` is spared

            start = time.monotonic()  # fetching and hashing the source count as loading it
            progress.begin("fetching and hashing the source")
            with working():
                inputs = write_job(plan, plan.settings.stages, job, tried)
            if check:
                check(inputs)
            marks, dvc = finished_marks(inputs), DvcJob(job, remote)
            for stage in plan.settings.stages:
                if stage == first_slow:
                    tried()
                progress.begin(stage)
                dvc.reproduce(stage)
                write_text(marks[stage], "")
                seconds[stage], start = time.monotonic() - start, time.monotonic()
                if stage == "verify" and not read_json(job.output(stage) / "verify.json")["passed"]:
                    break
        report = collect_report(job, seconds)
        report["notes"] += tried()
        yield job, report
