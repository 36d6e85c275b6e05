"""Stages run in child processes. This is both ends of that: their environment, their log, and their errors."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from qpipe import errors
from qpipe.errors import Problem, QpipeError, Refusal, failure, one_line
from qpipe.executor.folder import JobFolder
from qpipe.support import machine, progress, units
from qpipe.support.environment import DRIVER, cache_folder
from qpipe.support.files import Json, read_json, write_json
from qpipe.support.processes import exit_with_parent

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DISK_WORDS = ("No space left", "quota exceeded", "File too large", "iostream error", "disk is full", "disk I/O")


def child_environment() -> dict[str, str]:
    return {DRIVER: str(os.getpid()), "QPIPE_CACHE": str(cache_folder()), "PYTHONUTF8": "1"}


def is_disk_error(error: Exception) -> bool:
    return getattr(error, "errno", None) in _DISK_ERRORS or any(words in str(error) for words in _DISK_WORDS)


def start_child(name: str, job: JobFolder, inputs: Json) -> Callable[[], None]:
    """One of the steps that are no DVC stage. Gives a function that waits for it and raises its error."""
    write_json(job.inputs(name), inputs)
    job.error(name).unlink(missing_ok=True)
    command = [sys.executable, "-P", "-m", "qpipe", "stage", name]
    process = subprocess.Popen(command, cwd=job.root, env=os.environ | child_environment())

    def wait() -> None:
        with process:
            try:
                status = process.wait()
            finally:
                process.kill()  # if the wait was interrupted
        if status:
            raise child_error(name, job, status)

    return wait


def run_child(name: str, job: JobFolder, inputs: Json) -> None:
    start_child(name, job, inputs)()


def explain(error: Exception, doing: str, place: Path) -> QpipeError:
    """An unplanned error as a message. `place` is where the step was writing."""
    if isinstance(error, QpipeError):
        return error
    if is_disk_error(error):
        free = units.size(machine.free_disk(place))
        cause = f"{doing} could not write to the disk that holds {place} ({free} free): {one_line(error)}"
        return failure(cause, "free some space or raise the file size limit, then run the same command to resume.")
    if isinstance(error, MemoryError):
        return failure(f"{doing} ran out of memory.", "free some memory, then run the same command to resume.")
    fix = "run the same command to resume"
    try:
        log = cache_folder() / "logs" / f"error-{os.getpid()}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("".join(traceback.format_exception(error)), encoding="utf-8", errors="replace")
        fix += f"; if it fails again, report it with {log}"
    except OSError:
        pass
    return failure(f"{doing} failed: {type(error).__name__}: {one_line(error)}", fix + ".")


def serve(name: str, job: JobFolder, work: Callable[[], None]) -> int:
    """Run `work` as the child process, and return its exit status."""
    driver = os.environ.get(DRIVER)
    if driver:
        exit_with_parent(int(driver))
    # Libraries write to the temp folder and chatter on both streams. The first goes to the cache's disk, the
    # second to a log; progress bars keep the terminal.
    temporary = job.state / f"{name}.tmp"
    temporary.mkdir(parents=True, exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
    terminal = os.fdopen(os.dup(sys.stderr.fileno()), "w", encoding="utf-8")
    progress.draw_on(terminal)
    with (job.state / f"{name}.log").open("wb") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    try:
        work()
        return errors.DONE
    except KeyboardInterrupt:
        _report(QpipeError(), errors.INTERRUPTED, name, job)
        os._exit(errors.INTERRUPTED)  # without waiting for worker threads
    except Exception as error:
        explained = explain(error, name, cache_folder())
        if not (driver and _report(explained, explained.status, name, job)):
            print(explained, file=terminal, flush=True)
        return explained.status
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _report(error: QpipeError, status: int, name: str, job: JobFolder) -> bool:
    try:
        write_json(job.error(name), {"status": status, "problems": [asdict(item) for item in error.problems]})
    except OSError:  # the disk is full
        return False
    return True


def child_error(name: str, job: JobFolder, status: int | None) -> BaseException:
    """For the driver: what to raise after a child failed."""
    if job.error(name).exists():
        stored = read_json(job.error(name))
        if stored["status"] == errors.INTERRUPTED:
            return KeyboardInterrupt()
        kind = Refusal if stored["status"] == errors.REFUSED else QpipeError
        return kind(*(Problem(**item) for item in stored["problems"]))
    if status in (-2, errors.INTERRUPTED):
        return KeyboardInterrupt()
    log = job.state / f"{name}.log"
    last = log.read_text("utf-8", errors="replace").strip()[-300:] if log.exists() else ""
    how = "was killed, as happens when memory runs out" if status in (-9, 137) else f"ended with status {status}"
    cause = f"{name} {how}." + (f" Its last output: {' '.join(last.split())}" if last else "")
    return failure(cause, "run the same command to resume.")
