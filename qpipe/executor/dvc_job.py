"""One throwaway DVC repository a job, over the cache that all jobs and `dvc repro` share."""

import logging
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import yaml
from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.stage.cache import _get_stage_hash
from dvc.stage.exceptions import StageCmdFailedError
from dvc_data.hashfile import _progress

from qpipe.errors import failure
from qpipe.executor.child import child_environment, child_error
from qpipe.executor.folder import JobFolder
from qpipe.executor.objects import dvc_cache, object_name
from qpipe.executor.outputs import is_intact, md5
from qpipe.executor.pipeline import stage_definitions
from qpipe.executor.remote import Remote
from qpipe.executor.stage_process import DVC_STATE, scratch_folder
from qpipe.support import machine
from qpipe.support.environment import cache_folder, temporary_variables
from qpipe.support.files import locked, write_text
from qpipe.support.quiet import working


class _Unnamed(_progress.QueryingProgress):  # type: ignore[misc]
    """DVC's own takes the cache's path for a format string, and so fails on braces."""

    def __init__(self, *given: Any, name: str | None = None, **options: Any) -> None:
        super().__init__(*given, **options)


_progress.QueryingProgress = _Unnamed


class DvcJob:
    def __init__(self, job: JobFolder, remote: Remote | None = None) -> None:
        self._job, self._cache, self._remote = job, dvc_cache(), remote
        write_text(job.root / "dvc.yaml", yaml.safe_dump({"stages": stage_definitions()}))
        write_text(job.root / ".dvc" / "config", "[core]\nno_scm = true\n")
        # `qpipe` in the stages' commands must be this very installation, on the PATH or not.
        launcher = job.state / "bin" / "qpipe"
        write_text(launcher, f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m qpipe "$@"\n')
        launcher.chmod(0o755)
        logging.getLogger("dvc").setLevel(logging.CRITICAL)
        logging.getLogger("dvc_data").setLevel(logging.CRITICAL)
        logging.getLogger("dvc_objects").setLevel(logging.CRITICAL)

    def reproduce(self, stage: str) -> None:
        """Restore the stage's output or compute it. Another job with the same inputs waits, then restores."""
        scratch = scratch_folder(stage, self._job)

        def waiting() -> None:
            print(f"{stage}: waiting for another run that is computing it", file=sys.stderr)

        # The benchmark's own process takes the machine for itself, and only if the stage is not cached.
        with (
            locked(cache_folder() / "locks" / scratch.name, waiting),
            nullcontext() if stage == "benchmark" else working(),
        ):
            entries = self._entries(stage)
            if self._remote and not any(entries.glob("[0-9a-f]*")):
                self._remote.pull(entries)
            try:
                self._run(stage, force=False)
                sound = is_intact(self._job.output(stage)) and self._is_listed(stage)
            except (DvcException, TypeError, ValueError, KeyError):  # how DVC meets a damaged entry
                sound = False
            if not sound:
                self._evict(stage)
                self._run(stage, force=True)
                if not is_intact(self._job.output(stage)):
                    raise failure(f"the cache keeps damaging the output of {stage}.", f"delete {cache_folder()}.")
            with locked(cache_folder() / "locks" / f"{scratch.name}.scratch"):
                shutil.rmtree(scratch, ignore_errors=True)
            listing = self._listing(stage)
            for entry in (own for own in entries.glob("[0-9a-f]*") if listing.encode() in own.read_bytes()):
                with suppress(PermissionError):
                    entry.touch()  # `qpipe gc` goes by the last use
                if self._remote:
                    self._remote.push(entry)

    def _entries(self, name: str) -> Path:
        """The run cache's folder for the stage's present inputs."""
        with self._repo() as repo:
            stage = repo.stage.get_target(name)
            stage.save_deps()
            key = _get_stage_hash(stage)
        return self._cache / "runs" / key[:2] / key

    @contextmanager
    def _repo(self) -> Iterator[Any]:
        config = {
            "core": {"analytics": False, "check_update": False},
            "cache": {"dir": str(self._cache), "type": "hardlink,copy"},  # with reflink first, DVC copies
        }
        search = os.pathsep.join(["./.state/bin", os.environ.get("PATH", os.defpath)])
        variables = {**child_environment(), "PATH": search, "SHELL": "/bin/sh"}
        variables["DVC_SITE_CACHE_DIR"] = ".state/dvc"  # relative, as DVC expands `$` in this path
        with temporary_variables(variables), chdir(self._job.root), Repo(config=config) as repo:
            yield repo

    def _run(self, stage: str, force: bool) -> None:
        with self._repo() as repo:
            try:
                allocator = machine.allocator_variables(stage == "quantize") if stage in ("quantize", "verify") else {}
                with temporary_variables({DVC_STATE: repo.site_cache_dir, **allocator}):
                    repo.reproduce(stage, single_item=True, force=force)
            except DvcException as error:
                cause: Any = error.__cause__
                if isinstance(cause, StageCmdFailedError):
                    status = str(cause).rpartition(" ")[2]
                    raise child_error(stage, self._job, int(status) if status.lstrip("-").isdigit() else None) from None
                if isinstance(cause, OSError):
                    raise cause from None
                raise

    def _listing(self, stage: str) -> str:
        return yaml.safe_load((self._job.root / "dvc.lock").read_text("utf-8"))["stages"][stage]["outs"][0]["md5"]

    def _is_listed(self, stage: str) -> bool:
        """Whether DVC's own list of the output is whole. It reruns a stage for a damaged one, but never mends it."""
        path = self._cache / object_name(name := self._listing(stage))
        return path.exists() and f"{md5(path)}.dir" == name

    def _evict(self, stage: str) -> None:
        """Remove every cached file that is not what its name says. DVC would link to it again otherwise."""
        shutil.rmtree(self._job.output(stage), ignore_errors=True)
        for path in (self._cache / "files" / "md5").glob("??/*"):
            name = path.parent.name + path.name.removesuffix(".dir")
            with suppress(FileNotFoundError):
                if len(name) == 32 and md5(path) != name:
                    path.unlink()
