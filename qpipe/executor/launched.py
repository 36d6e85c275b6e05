"""A sweep's jobs on other machines. Workers compute and push; the machine that launched them delivers."""

import json
import os
import platform
import shutil
from collections.abc import Callable, Sequence
from contextlib import chdir, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from qpipe.config.launching import Launcher
from qpipe.config.mapping import Mapping
from qpipe.config.schema import Settings
from qpipe.config.typed import build
from qpipe.errors import Problem, QpipeError, Refusal, failure, one_line
from qpipe.executor.child import explain
from qpipe.executor.delivery import deliver
from qpipe.executor.driver import computed
from qpipe.executor.folder import new_job
from qpipe.executor.objects import dvc_cache, object_name
from qpipe.executor.outputs import Listing, md5
from qpipe.executor.remote import Remote
from qpipe.executor.sweep import SweepJob, shared_first
from qpipe.plan.planner import make_plan
from qpipe.report.folder import MODEL
from qpipe.support.environment import cache_folder, temporary_variables, turn_off_telemetry
from qpipe.support.files import Json
from qpipe.support.quiet import working


@dataclass(frozen=True)
class _Worker:
    mappings: list[Mapping]
    folder: str  # relative paths are from here, where the worker has it
    variables: dict[str, str]

    def __call__(self, text: str) -> Json:
        turn_off_telemetry()
        job = json.loads(text)
        with temporary_variables(self.variables), chdir(self.folder) if Path(self.folder).is_dir() else nullcontext():
            try:
                plan, _ = make_plan(build(Settings, job["settings"]), self.mappings, job["command"], delivers=False)
                with computed(plan) as (_, report):
                    return {"report": report}
            except Exception as error:
                found = explain(error, "the job", cache_folder())
                problems = [[f"on {platform.node()}: {own.cause}", own.fix] for own in found.problems]
                return {"refused": isinstance(found, Refusal), "problems": problems}


def run_launched(
    launcher: Launcher, jobs: list[SweepJob], mappings: Sequence[Mapping], folder: Path, show: Callable[[str], None]
) -> list[Json | QpipeError]:
    """Each job's report, or why it has none. Without a remote, the workers use this cache by its path."""
    remotes = {name: Remote(name) for name in {job.settings.remote for job in jobs} if name}
    worker = _Worker(list(mappings), str(Path.cwd()), {} if remotes else {"QPIPE_CACHE": str(cache_folder())})

    def launch(chosen: list[SweepJob], until: str | None = None) -> list[Json]:
        texts = [
            json.dumps(
                {"settings": asdict(replace(job.settings, until=until or job.settings.until)), "command": job.command}
            )
            for job in chosen
        ]
        try:
            return launcher.map(worker, texts, folder)
        except QpipeError:
            raise
        except Exception as error:  # a cluster's own, of any kind
            cause = f"hydra/launcher={launcher.name} failed: {type(error).__name__}: {one_line(error)}"
            raise failure(cause, "check the cluster, then run the same command: finished stages are kept.") from None

    for stage, chosen in shared_first(jobs):
        show(f"launching {len(chosen)} shared job(s), as far as {stage}")
        launch(chosen, stage)  # one that fails here fails again below, under its own name
    show(f"launching {len(jobs)} job(s)")
    return [
        _received(job, result, remotes.get(job.settings.remote or ""))
        for job, result in zip(jobs, launch(jobs), strict=True)
    ]


def _received(job: SweepJob, result: Json, remote: Remote | None) -> Json | QpipeError:
    if "report" not in result:
        return (Refusal if result["refused"] else QpipeError)(*(Problem(*own) for own in result["problems"]))
    try:
        if "export" in result["report"]["stages"]:
            _deliver(result["report"], Path(str(job.settings.output)), remote)
    except Exception as error:
        return explain(error, "fetching the build", cache_folder())
    return result["report"]


def _deliver(report: Json, output: Path, remote: Remote | None) -> None:
    """By the files' hashes, so this machine needs neither the source nor the workers' type of processor."""
    with new_job() as job:
        with working():
            for name, file in report["files"].items():
                stored, own = dvc_cache() / object_name(file["md5"]), job.output("export") / MODEL / name
                own.parent.mkdir(parents=True, exist_ok=True)
                if stored.exists() and md5(stored) == file["md5"]:
                    try:
                        os.link(stored, own)
                    except OSError:
                        shutil.copyfile(stored, own)
                elif not (remote and remote.download(file["md5"], own)):
                    fix = "run the same command again." if remote else "set remote= to storage that all machines reach."
                    raise failure(f"the workers' {name} is not in {'the remote' if remote else 'this cache'}.", fix)
            Listing(job.output("export"), 1).write()
        deliver(job, report, output)
