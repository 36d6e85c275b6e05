"""`qpipe stage NAME`: the command behind every stage, under `qpipe` and under `dvc repro` alike."""

import importlib
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from qpipe.config.schema import UPSTREAM, BenchmarkSettings
from qpipe.errors import failure, refusal
from qpipe.executor.child import serve
from qpipe.executor.folder import JobFolder, using_cache
from qpipe.executor.outputs import LISTING, Listing, is_intact, listed_hashes
from qpipe.stages import Stage
from qpipe.support import progress
from qpipe.support.environment import DRIVER, cache_folder
from qpipe.support.files import Json, files_in, locked, read_json, write_json
from qpipe.support.hashing import digest, stamp
from qpipe.support.quiet import timing, working

if TYPE_CHECKING:
    from qpipe.targets.base import Target

STEPS = ("preflight", "score", "time")  # what else runs in a process of its own
DVC_STATE = "QPIPE_DVC_STATE"
_WORTH_TELLING_DVC = 64 * 2**20


def scratch_folder(name: str, job: JobFolder) -> Path:
    """Named by the stage's inputs, so any later run with the same ones resumes in it. DVC never deletes it."""
    upstream = [listed_hashes(job.output(other)) for other in UPSTREAM[name]]
    return cache_folder() / "scratch" / f"{name}-{digest([read_json(job.inputs(name)), upstream])}"


def run_stage(name: str, job: JobFolder) -> int:
    if not job.inputs(name).exists():
        raise refusal(f"{job.inputs(name)} does not exist.", "run stages through `qpipe model=...` or `dvc repro`.")
    progress.begin(name)
    return serve(name, job, lambda: _in_turn(name, job))


def _in_turn(name: str, job: JobFolder) -> None:
    """Under `qpipe`, the driver holds the cache, and the machine for all but a timing."""
    with ExitStack() as held:
        if DRIVER not in os.environ:
            held.enter_context(using_cache())
        if name in ("benchmark", "time") or DRIVER not in os.environ:
            held.enter_context(timing() if name in ("benchmark", "time") else working())
        (_stage if name in UPSTREAM else _step)(name, job)


def _step(name: str, job: JobFolder) -> None:
    from qpipe.targets import target_of

    inputs = read_json(job.inputs(name))
    target = target_of(inputs["target"])
    if name == "preflight":
        from qpipe.checkpoint.source import copy_files
        from qpipe.checkpoint.turns import turn_end_notes

        if not (inputs["processor_files"] or inputs["surveyed"]):
            _hide_torch()
        copy_files(inputs["files"], Path(inputs["source"]), side_files := Path(tempfile.mkdtemp()))
        target.preflight(side_files)
        if inputs["processor_files"]:
            copy_files(inputs["processor_files"], Path(inputs["source"]), side_files)
            target.preflight_vision(side_files)
        elif inputs["surveyed"]:
            code = Path(inputs["source"]) if inputs["runs_own_code"] else None
            target.preflight_class(read_json(side_files / "config.json"), code)
        write_json(job.result(name), {"format_version": 1, "notes": turn_end_notes(side_files)})
    else:
        write_json(job.result(name), _measure(name, job, target, inputs))


def _measure(name: str, job: JobFolder, target: "Target", inputs: Json) -> Json:
    from qpipe.model.source import SourceModel

    source = SourceModel(job.output("load"), Path(inputs["source"]))
    if name == "time":
        from qpipe.targets.baseline import time_beside_source

        settings = BenchmarkSettings(**inputs["settings"])
        return time_beside_source(target, Path(inputs["build"]), source, settings, job.state, inputs["threads"], False)
    from qpipe.targets.audit import audit

    return audit(target, source, job.state, inputs)


def _hide_torch() -> None:
    """transformers imports it whenever it can, which takes seconds. Tokenizers and configs work without it."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _stage(name: str, job: JobFolder) -> None:
    start, facts = time.monotonic(), read_json(job.facts_file)
    for other in UPSTREAM[name]:
        if not is_intact(job.output(other)):
            cause = f"the stored output of {other} has been changed or damaged."
            raise failure(cause, "run the same settings with `qpipe`, which rebuilds it.")
    scratch = scratch_folder(name, job)
    with locked(cache_folder() / "locks" / f"{scratch.name}.scratch"):
        out = scratch / "out"
        if not is_intact(out):  # else a run was killed between finishing it and storing it
            _compute(name, job, facts, scratch)
        _publish(out, job.output(name))
        if DRIVER not in os.environ:  # the driver removes it once DVC has the files
            shutil.rmtree(scratch)
    _tell_dvc(job.output(name))
    write_json(job.timing(name), {"seconds": time.monotonic() - start})


def _compute(name: str, job: JobFolder, facts: Json, scratch: Path) -> None:
    out, work = scratch / "out", scratch / "work"
    if (out / LISTING).exists():  # finished once, and damaged since
        shutil.rmtree(scratch)
    if parts := sorted(out.glob("[!.]*.safetensors")):
        _check_parts(name, parts, work)
    for folder in (out, work):
        folder.mkdir(parents=True, exist_ok=True)
        for unfinished in list(folder.glob(".*")):
            unfinished.unlink()
    listing, texts = Listing(out, facts["threads"]), [Path(path) for path in facts["texts"].get(name, [])]
    places = Path(facts["source"]), texts, job.root, out, work
    stage = Stage(read_json(job.inputs(name)), *places, facts["threads"], listing.add, facts["task_files"])
    _check_unchanged(facts, scratch)
    importlib.import_module(f"qpipe.stages.{name}").run(stage)
    _check_unchanged(facts, scratch)
    shutil.rmtree(work)
    listing.write()


def _check_parts(name: str, parts: list[Path], work: Path) -> None:
    """Those that an interrupted run left. `work` goes with a damaged one, as it would lead the run past it."""
    from qpipe.checkpoint.saving import is_sound

    if damaged := [path for path in parts if not is_sound(path)]:
        progress.say(f"{name}: {len(damaged)} file(s) of an interrupted run are damaged, and are computed again")
        shutil.rmtree(work, ignore_errors=True)
        for path in damaged:
            path.unlink()
    if done := sum(path.match("block-????.safetensors") for path in parts if path not in damaged):
        progress.say(f"{name}: resuming, with {done} block(s) done")


def _check_unchanged(facts: Json, scratch: Path) -> None:
    """A result from files that changed after they were hashed would be cached under the wrong key."""
    for name, before in facts["stamps"].items():
        if not Path(name).exists() or stamp(Path(name)) != before:
            shutil.rmtree(scratch)
            raise failure(f"{name} changed during the run.", "run the same command again.")


def _publish(finished: Path, output: Path) -> None:
    partial = output.with_name(f".{output.name}.partial")
    for old in (partial, output):
        shutil.rmtree(old, ignore_errors=True)
    for name in files_in(finished):
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(finished / name, partial / name)
        except OSError:  # another disk, or one without hard links
            shutil.copyfile(finished / name, partial / name)
    partial.rename(output)


def _tell_dvc(output: Path) -> None:
    """Put the hashes in DVC's own table, which saves it reading gigabytes again."""
    hashes = listed_hashes(output)
    if DVC_STATE not in os.environ or sum((output / name).stat().st_size for name in hashes) < _WORTH_TELLING_DVC:
        return
    from dvc_data.hashfile.hash_info import HashInfo
    from dvc_data.hashfile.state import State
    from dvc_objects.fs.local import LocalFileSystem

    state = State(str(output.parent), os.environ[DVC_STATE])
    for name, value in hashes.items():
        state.save(str(output / name), LocalFileSystem(), HashInfo("md5", value))
    state.close()
