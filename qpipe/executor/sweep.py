"""A sweep's jobs: one for each distinct build, each with a folder of its own, and all planned before any runs."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from qpipe.config.mapping import Mapping
from qpipe.config.overrides import command_of
from qpipe.config.schema import STAGES, Settings
from qpipe.errors import Refusal, refusal
from qpipe.plan.output import check_writable
from qpipe.plan.planner import make_plan
from qpipe.plan.recipe import without_unread
from qpipe.plan.types import Plan
from qpipe.report.folder import read_report
from qpipe.report.sweep import foreign_reports
from qpipe.support.hashing import digest
from qpipe.support.progress import track

DEFAULT_FOLDER = "outputs/sweep"
_IN_LABEL = ("model", "quant", "target")


@dataclass
class SweepJob:
    name: str
    settings: Settings
    command: str
    swept: set[tuple[str, str]]  # the values that it stands for
    unread: list[str] = field(default_factory=list)  # settings that this recipe or target does not read
    combinations: int = 1
    refusal: Refusal | None = None
    stage_keys: dict[str, str] = field(default_factory=dict)  # equal for jobs that share the stage
    size: float = 0
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def note(self) -> str:
        verb = "do" if len(self.unread) > 1 else "does"
        parts = [f"{', '.join(self.unread)} {verb} not apply to this build"] if self.unread else []
        return "; ".join(parts + ([f"{self.combinations} jobs collapsed into one"] if self.combinations > 1 else []))

    def absorb(self, other: "SweepJob") -> None:
        self.combinations += other.combinations
        self.swept |= other.swept
        self.unread = list(dict.fromkeys([*self.unread, *other.unread]))


def report_folder(output: str) -> Path:
    """Where a sweep's or a comparison's two reports may go."""
    folder = Path(output).expanduser().resolve()
    check_writable(folder, "the reports' folder", "set output= to a folder that you can write.")
    if (foreign := foreign_reports(folder)) or read_report(folder):
        cause = (
            f"{foreign[0]} is not a sweep's report, and would be overwritten." if foreign else f"{folder} is a build."
        )
        raise refusal(cause, "set output= to another folder.")
    return folder


def sweep_jobs(
    combinations: list[tuple[dict[str, Any], Settings]], swept: Sequence[str], flags: Sequence[str]
) -> tuple[Path, list[SweepJob]]:
    """The sweep's folder and its jobs. Each combination is the values of the command's keys, and its settings."""
    outputs = {settings.output for _, settings in combinations}
    if len(outputs) > 1:
        raise refusal(
            "output= differs between the jobs of the sweep.", "give one folder: each build gets its own inside."
        )
    folder, jobs, stems = report_folder(outputs.pop() or DEFAULT_FOLDER), dict[str, SweepJob](), Counter[str]()
    for values, given in combinations:
        settings, unread = without_unread(given)
        read = {key: value for key, value in values.items() if not {key, key.partition(".")[0]} & {*unread}}
        job = SweepJob("", settings, "", {(key, str(values[key])) for key in swept}, unread)
        if first := jobs.get(repr(settings)):
            first.absorb(job)
            continue
        words = [f"{key.rpartition('.')[2]}={read[key]}" for key in swept if key in read and key not in _IN_LABEL]
        stems[stem := re.sub(r"[^\w.=+-]+", "_", "-".join([settings.label, *words]))[:150]] += 1
        job.name = stem if stems[stem] == 1 else f"{stem}~{stems[stem]}"
        job.command = command_of({key: value for key, value in read.items() if key != "output"}, flags)
        job.settings, jobs[repr(settings)] = replace(settings, output=str(folder / job.name)), job
    return folder, list(jobs.values())


def plan_jobs(jobs: list[SweepJob], mappings: Sequence[Mapping], runs_here: bool) -> list[SweepJob]:
    """Each gets its estimates or its refusal, and those that the plan makes equal collapse.

    All take a Hub model at the commit that the first one found.
    """
    kept: dict[str, SweepJob] = {}
    commits: dict[str, str | None] = {}
    for job in track(jobs, "plan"):
        model = job.settings.model
        settings = replace(job.settings, model=replace(model, revision=commits.get(repr(model)) or model.revision))
        try:
            plan, estimates = make_plan(settings, mappings, runs_here=runs_here)
        except Refusal as error:
            job.refusal, kept[job.name] = error, job
            continue
        commits[repr(model)] = commit = None if Path(model.id).expanduser().exists() else plan.source.revision
        job.settings = replace(settings, model=replace(model, revision=commit or model.revision))
        job.stage_keys, job.size, job.seconds = _stage_keys(plan, repr(model)), estimates.size, estimates.seconds
        if (first := kept.setdefault(job.stage_keys["benchmark"], job)) is not job:
            first.absorb(job)
    return list(kept.values())


def _stage_keys(plan: Plan, model: str) -> dict[str, str]:
    """As the cache's keys, but with names for hashes: nothing has been downloaded yet."""
    own, target = plan.settings, plan.target
    reads = {
        "load": (model, own.arch, plan.reading.mapping is None),
        "calibrate": (plan.needs, plan.calibration),
        "quantize": (
            plan.method_name,
            plan.method.options(own.quant),
            own.quant.has_ranges,
            own.quant.kv_cache is None,
            plan.budget,
            sorted((plan.formats | plan.unused_formats).items()),
        ),
        "export": target.identity("export"),
        "verify": (target.identity("verify"), plan.scoring, plan.max_kl, own.verify),
        "benchmark": (own.benchmark, own.threads, own.until),
    }
    keys, key = {}, ""
    for stage, read in reads.items():
        keys[stage] = key = digest([key, repr(read)])
    return keys


def shared_first(jobs: Sequence[SweepJob]) -> list[tuple[str, list[SweepJob]]]:
    """Rounds of jobs to stop at a stage, so that no two machines compute one: a remote is no lock."""
    rounds = []
    for stage, following in pairwise(STAGES):
        groups: dict[str, list[SweepJob]] = {}
        for job in (job for job in jobs if stage in job.settings.stages):
            groups.setdefault(job.stage_keys[stage], []).append(job)
        parting = [own[0] for own in groups.values() if len({job.stage_keys[following] for job in own}) > 1]
        rounds += [(stage, parting)] if parting else []
    return rounds


def never_built(jobs: Sequence[SweepJob]) -> bool:
    """Whether a listed value fits no combination: that is a mistake, and no mere gap in the format."""
    possible = {value for job in jobs if not job.refusal for value in job.swept}
    return any(job.refusal and (not job.swept or job.swept - possible) for job in jobs)
