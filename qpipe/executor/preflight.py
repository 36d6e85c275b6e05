"""The target's trial of the tokenizer, the chat template and the code, before any weight is downloaded or quantized."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from qpipe.errors import QpipeError
from qpipe.executor.child import start_child
from qpipe.executor.folder import JobFolder
from qpipe.plan.keys import preflight_facts, preflight_key
from qpipe.plan.types import Plan
from qpipe.support.environment import cache_folder
from qpipe.support.files import read_json, write_json
from qpipe.support.quiet import working

NAME = "preflight"


@contextmanager
def started(plan: Plan, job: JobFolder) -> Iterator[Callable[[], list[str]]]:
    """Runs beside the quick work. Gives a function that waits for its pass, as leaving does, and returns its notes.

    The thread only waits. The caller changes the variables and the working folder for DVC meanwhile, so a process that
    the thread started could get the wrong ones, or fail with EFAULT.
    """
    with ExitStack() as room:
        room.enter_context(working())
        finish, held = _start(plan, job), room.pop_all()

    def wait() -> list[str]:
        with held:
            return finish()

    with ThreadPoolExecutor(1) as background:
        tried = background.submit(wait)
        yield tried.result
        tried.result()


def _start(plan: Plan, job: JobFolder) -> Callable[[], list[str]]:
    """In a child process, which takes the libraries' memory with it when it ends. A pass is remembered."""
    mark = cache_folder() / NAME / preflight_key(plan)
    with suppress(QpipeError):  # not there yet, or damaged
        notes = read_json(mark)["notes"]
        return lambda: notes
    files = {"source": str(plan.source.folder), "files": plan.source.side_files}
    wait = start_child(NAME, job, {"target": plan.target.identity(NAME), **files, **preflight_facts(plan)})

    def finish() -> list[str]:
        wait()
        write_json(mark, result := read_json(job.result(NAME)))
        return result["notes"]

    return finish
