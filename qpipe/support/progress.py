"""Progress bars with the time left. They show on a terminal only, and leave nothing behind."""

import sys
from collections.abc import Iterable, Iterator, Sized
from typing import TextIO, TypeVar

T = TypeVar("T")

_terminal: TextIO | None = None


def draw_on(stream: TextIO) -> None:
    """Use this stream: a stage sends its own standard error to a log."""
    global _terminal
    _terminal = stream


def say(text: str) -> None:
    print(text, file=_terminal or sys.stderr, flush=True)


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    stream = _terminal or sys.stderr
    if not stream.isatty():
        yield from items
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
        task = bars.add_task(label, total=len(items) if isinstance(items, Sized) else total)
        bars.advance(task, 0)
        for item in items:
            yield item
            bars.advance(task)
