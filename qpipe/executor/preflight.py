"""The target's trial of the tokenizer and the chat template, before any weight is downloaded or quantized."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from qpipe.executor.child import child_environment, child_error
from qpipe.executor.folder import JobFolder
from qpipe.plan.keys import preflight_key
from qpipe.plan.types import Plan
from qpipe.support.environment import cache_folder
from qpipe.support.files import write_json, write_text

NAME = "preflight"


@contextmanager
def started(plan: Plan, job: JobFolder) -> Iterator[Callable[[], None]]:
    """Runs beside the quick work. Gives a function that waits for its pass, as leaving the block does."""
    with ThreadPoolExecutor(1) as background:
        tried = background.submit(_run, plan, job)
        yield tried.result
        tried.result()


def _run(plan: Plan, job: JobFolder) -> None:
    """In a child process, which takes the libraries' memory with it when it ends. A pass is remembered."""
    mark = cache_folder() / NAME / preflight_key(plan)
    if mark.exists():
        return
    write_json(job.inputs(NAME), {"format": plan.settings.target.format, "source": str(plan.source.folder)})
    command = [sys.executable, "-P", "-m", "qpipe", "stage", NAME]
    status = subprocess.run(command, cwd=job.root, env=os.environ | child_environment(), check=False).returncode
    if status:
        raise child_error(NAME, job, status)
    write_text(mark, "")
