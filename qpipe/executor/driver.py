"""Runs one plan to its end."""

import time

from qpipe.executor import preflight
from qpipe.executor.collect import collect_report
from qpipe.executor.delivery import deliver
from qpipe.executor.folder import new_job
from qpipe.executor.job import write_job
from qpipe.plan.keys import finished_marks
from qpipe.plan.types import Plan
from qpipe.support.files import Json, read_json, write_text


def execute(plan: Plan) -> Json:
    """Run or restore the stages, deliver the build if there is one, and return the report."""
    from qpipe.executor.dvc_job import DvcJob  # importing DVC takes a second, which `until=plan` is spared

    seconds: dict[str, float] = {}
    first_slow = "calibrate" if plan.needs == "statistics" else "quantize"
    with new_job() as job, preflight.started(plan, job) as tried:
        start = time.monotonic()  # fetching and hashing the source count as loading it
        marks = finished_marks(write_job(plan, plan.settings.stages, job, tried))
        dvc = DvcJob(job)
        for stage in plan.settings.stages:
            if stage == first_slow:
                tried()
            dvc.reproduce(stage)
            write_text(marks[stage], "")
            seconds[stage], start = time.monotonic() - start, time.monotonic()
            if stage == "verify" and not read_json(job.output(stage) / "verify.json")["passed"]:
                break
        report = collect_report(job, seconds)
        if "export" in seconds:
            deliver(job, report, plan.output)
    return report
