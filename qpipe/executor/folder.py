"""The layout of a job's folder: a throwaway one in the cache for `qpipe`, and outputs/ for `dvc repro`."""

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from qpipe.support.environment import cache_folder
from qpipe.support.files import locked
from qpipe.support.progress import say


@dataclass(frozen=True)
class JobFolder:
    root: Path

    def inputs(self, stage: str) -> Path:
        return self.root / "plan" / f"{stage}.json"

    def output(self, stage: str) -> Path:
        return self.root / stage

    @property
    def facts_file(self) -> Path:
        """Paths, the thread count and the resolved settings: needed to run and to report, but in no cache key."""
        return self.root / "plan" / "job.json"

    @property
    def state(self) -> Path:
        return self.root / ".state"

    def timing(self, stage: str) -> Path:
        """Written by a stage that really ran."""
        return self.state / f"{stage}.ran.json"

    def result(self, step: str) -> Path:
        return self.state / f"{step}.result.json"

    def error(self, stage: str) -> Path:
        return self.state / f"{stage}.error.json"


class _InUse(Exception):
    pass


def _give_up() -> None:
    raise _InUse


def using_cache(alone: bool = False) -> AbstractContextManager[None]:
    """Runs share it, and `qpipe gc` has it alone."""
    waiting = "gc: waiting for the runs that use this cache" if alone else "waiting: `qpipe gc` is freeing the cache"
    return locked(cache_folder() / "in-use.lock", partial(say, waiting), shared=not alone)


@contextmanager
def new_job() -> Iterator[JobFolder]:
    """A folder on the cache's disk, so that outputs are linked and not copied. Those of killed runs are removed."""
    jobs = cache_folder() / "jobs"
    jobs.mkdir(parents=True, exist_ok=True)
    root = jobs / secrets.token_hex(8)
    with ExitStack() as held:
        held.enter_context(using_cache())
        with locked(jobs):
            for other in jobs.iterdir():
                if not re.fullmatch("[0-9a-f]{16}", other.name):  # the cache may be in a folder of the user's
                    continue
                with suppress(_InUse, FileNotFoundError), locked(other, _give_up):
                    shutil.rmtree(other, ignore_errors=True)
            root.mkdir()
            held.enter_context(locked(root))
        try:
            yield JobFolder(root)
        finally:
            with locked(jobs):
                shutil.rmtree(root, ignore_errors=True)
