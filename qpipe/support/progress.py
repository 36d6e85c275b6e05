"""Progress: on a terminal, bars with the time left, which then vanish; in a pipe or a log, a line now and then."""

import os
import secrets
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TextIO, TypeVar

from qpipe.support import units
from qpipe.support.environment import cache_folder, temporary_variables

T = TypeVar("T")
SECONDS_A_LINE = 20.0
_STATE = "QPIPE_PROGRESS"  # a file, where any process of the run says what it is counting
_SECONDS_A_COUNT = 1.0

_terminal: TextIO | None = None
_step = "starting"


def draw_on(stream: TextIO) -> None:
    """Use this stream: a stage sends its own standard error to a log."""
    global _terminal
    _terminal = stream


def say(text: str) -> None:
    print(text, file=_terminal or sys.stderr, flush=True)


def begin(step: str) -> None:
    """Names what the lines are about while nothing is being counted."""
    global _step
    _step = step


@contextmanager
def plain_lines() -> Iterator[None]:
    """Unless there is a terminal, or a parent process prints them."""
    if _STATE in os.environ or (_terminal or sys.stderr).isatty():
        yield
        return
    state, start, done = (
        cache_folder() / "logs" / f"progress-{secrets.token_hex(16)}",
        time.monotonic(),
        threading.Event(),
    )

    def print_lines() -> None:
        while not done.wait(SECONDS_A_LINE):
            counted = ""
            with suppress(OSError):
                counted = state.read_text("utf-8")
            with suppress(OSError):
                say(f"progress: {timedelta(seconds=round(time.monotonic() - start))}, {counted or _step}")

    threading.Thread(target=print_lines, daemon=True).start()
    try:
        with temporary_variables({_STATE: str(state)}):
            yield
    finally:
        done.set()
        with suppress(OSError):
            state.unlink()


def _counted(items: Iterable[T], label: str, total: int | None, state: Path) -> Iterator[T]:
    start = told = time.monotonic()
    try:
        for count, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) - told >= _SECONDS_A_COUNT:
                left = (
                    f" of {total}, about {units.duration((now - start) / count * (total - count))} left"
                    if total
                    else ""
                )
                with suppress(OSError):  # there is no cache yet, or its disk is full
                    state.parent.mkdir(exist_ok=True)
                    state.write_text(f"{label}: {count}{left}", "utf-8")
                told = now
    finally:
        if told != start:
            with suppress(OSError):
                state.unlink()


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    stream, total = _terminal or sys.stderr, len(items) if isinstance(items, Sized) else total
    if not stream.isatty():
        yield from _counted(items, label, total, Path(os.environ[_STATE])) if _STATE in os.environ else items
        return
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("left"),
        progress.TimeRemainingColumn(),
        console=Console(file=stream),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=4,
        speed_estimate_period=3600,
    )
    with bars:
        task = bars.add_task(label, total=total)
        bars.advance(task, 0)
        for item in items:
            yield item
            bars.advance(task)
