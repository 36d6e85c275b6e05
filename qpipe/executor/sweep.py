"""A sweep's jobs: one for each distinct build, each with a folder of its own."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qpipe.config.schema import Settings
from qpipe.errors import refusal
from qpipe.plan.output import check_writable
from qpipe.plan.recipe import without_unread
from qpipe.report.sweep import foreign_reports

DEFAULT_FOLDER = "outputs/sweep"
_IN_LABEL = ("model", "quant", "target")


@dataclass
class SweepJob:
    name: str
    settings: Settings
    unread: list[str] = field(default_factory=list)  # settings that this recipe does not read
    combinations: int = 1


def sweep_jobs(combinations: list[tuple[dict[str, Any], Settings]]) -> tuple[Path, list[SweepJob]]:
    """The sweep's folder and its jobs. Each combination is the values of the swept keys, and its settings."""
    outputs = {settings.output for _, settings in combinations}
    if len(outputs) > 1:
        raise refusal(
            "output= differs between the jobs of the sweep.", "give one folder: each build gets its own inside."
        )
    folder = Path(outputs.pop() or DEFAULT_FOLDER).expanduser().resolve()
    check_writable(folder, "the sweep's folder", "set output= to a folder that you can write.")
    if foreign := foreign_reports(folder):
        raise refusal(
            f"{foreign[0]} is not a sweep's report, and would be overwritten.", "set output= to another folder."
        )
    jobs: dict[str, SweepJob] = {}
    for swept, given in combinations:
        settings, unread = without_unread(given)
        if job := jobs.get(repr(settings)):
            job.combinations += 1
            job.unread = list(dict.fromkeys([*job.unread, *unread]))
            continue
        named = {key: value for key, value in swept.items() if not {key, key.partition(".")[0]} & {*unread}}
        words = [f"{key.rpartition('.')[2]}={value}" for key, value in named.items() if key not in _IN_LABEL]
        name = stem = re.sub(r"[^\w.=+-]+", "_", "-".join([settings.label, *words]))[:150]
        taken, copies = {job.name for job in jobs.values()}, 1
        while name in taken:
            name = f"{stem}-{(copies := copies + 1)}"
        jobs[repr(settings)] = SweepJob(name, replace(settings, output=str(folder / name)), unread)
    return folder, list(jobs.values())
