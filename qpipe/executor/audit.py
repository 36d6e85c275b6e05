"""Measures an existing build, of any tool's, against a source. The build is only read."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from qpipe.checkpoint.tensors import read_header
from qpipe.config.schema import ModelSettings, TargetSettings, VerifySettings
from qpipe.errors import QpipeError, Refusal, refusal
from qpipe.executor.child import run_child
from qpipe.executor.collect import completed
from qpipe.executor.driver import computed
from qpipe.executor.folder import JobFolder
from qpipe.plan.keys import verdict_inputs
from qpipe.plan.planner import plan_source
from qpipe.plan.types import Plan
from qpipe.report.folder import AUDITOR
from qpipe.support import progress
from qpipe.support.files import Json, read_json
from qpipe.support.hashing import file_hash
from qpipe.support.quiet import working
from qpipe.targets import load_target, target_class, target_names
from qpipe.targets.base import Target
from qpipe.targets.gguf.llama_cpp import header_of

_AS_RUN = (
    "qpipe cannot widen this file's weights, so {} scored it, on text without markers and with its activations "
    "rounded. Its KL compares only with others scored so."
)


def target_for(build: Path) -> Target | None:
    """The one that can run it, on the device that it has by default."""
    devices = {name: "gpu" if target_class(name).layout.runs_class else "cpu" for name in target_names()}
    targets = (load_target(TargetSettings(name, device=device)) for name, device in devices.items())
    return next((own for own in targets if build.exists() and own.files_of(build)), None)


def check_whole(build: Path) -> None:
    """By its headers alone, so that a cut download is refused before the source is fetched and run."""
    target = target_for(build)
    for path in target.files_of(build) if target else ():
        if path.suffix == ".gguf":
            header_of(path)
        elif path.suffix == ".safetensors":
            read_header(path)
        elif path.suffix == ".xml":
            ends = [int(at) + int(size) for at, size in re.findall(rb'offset="(\d+)" size="(\d+)"', path.read_bytes())]
            weights = path.with_suffix(".bin")
            if (size := weights.stat().st_size if weights.exists() else 0) < max(ends, default=0):
                cause = f"{weights} is truncated: it has {size:,} bytes, and {path.name} needs {max(ends):,}."
                raise refusal(cause, "fetch it again.")


def listed_files(build: Path) -> Json:
    target = target_for(build)
    files = sorted(target.files_of(build)) if target else []
    return {path.name: {"bytes": path.stat().st_size, "md5": file_hash(path, "md5")} for path in files}


@dataclass(frozen=True)
class Auditor:
    plan: Plan
    job: JobFolder
    loaded: Json  # the report of loading the source

    def _widened(self, file: Path, held: ExitStack) -> list[str] | None:
        """The file as a source, if qpipe has a mapping for it."""
        model = ModelSettings(str(file.parent), file.stem, file=file.name)
        with suppress(Refusal):
            plan = plan_source(
                replace(self.plan.settings, model=model, arch=None, verify=VerifySettings()), self.plan.mappings
            )
            job, _ = held.enter_context(computed(plan, tries_target=False))
            return [str(job.output("load")), str(plan.source.folder)]
        return None

    def measure(self, name: str, build: Path, is_timed: bool = True) -> Json:
        """A report as a build's, with what could be measured."""
        plan, job, notes, timed = self.plan, self.job, list[str](), None
        if (target := target_for(build)) is None:
            raise refusal(f"{build} holds no build.", "make it again.")
        check_whole(build)
        inputs = {"target": target.identity("verify"), "build": str(build), "threads": plan.threads}
        inputs |= {"source": str(plan.source.folder), "task_files": plan.tasks and plan.tasks.files}
        progress.begin(f"verify {name}")
        with ExitStack() as held:
            widened = self._widened(target.files_of(build)[0], held) if target.rounds_activations else None
            texts = {"texts": [str(path) for path in plan.scoring.source.fetch()], "widened": widened}
            with working():
                run_child("score", job, inputs | texts | verdict_inputs(plan))
        verify = read_json(job.result("score"))
        notes += [_AS_RUN.format(verify["runtime"])] * verify["scored_as_run"]
        if is_timed and verify["passed"]:
            progress.begin(f"benchmark {name}")
            try:
                run_child("time", job, inputs | {"settings": asdict(plan.timing)})
                timed = read_json(job.result("time"))
            except QpipeError as error:
                notes.append(f"not timed: {error.problems[0].cause}")
        files = listed_files(build)
        kept = ("format_version", "settings", "mapping", "paths", "source", "environment")
        report: Json = {key: self.loaded[key] for key in kept}
        report |= {"producer": AUDITOR, "name": name, "build": str(build)}
        report["settings"] = {
            key: own for key, own in report["settings"].items() if key not in ("quant", "target", "calib")
        }
        report |= {"size_bytes": sum(own["bytes"] for own in files.values()), "files": files, "layers": {}}
        return completed(report | {"verify": verify, "benchmark": timed, "notes": notes}, plan.info, target.layout)


@contextmanager
def auditing(plan: Plan) -> Iterator[Auditor]:
    """`plan` is `plan_source`'s."""
    with computed(plan, tries_target=False) as (job, loaded):
        yield Auditor(plan, job, loaded)
