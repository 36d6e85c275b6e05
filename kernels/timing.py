"""Device time, measured by replaying CUDA graphs: a launch from Python takes longer than a decode kernel runs."""

from collections.abc import Callable, Sequence
from functools import cache

import torch


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    """The calls as one graph. They run once before, so that they compile and tune outside it."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        stream.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def replay_times(graphs: Sequence[torch.cuda.CUDAGraph], rounds: int) -> list[list[float]]:
    """Microseconds, [graph][round]. The graphs take turns, so that a drifting clock meets them all alike."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    times: list[list[float]] = [[] for _ in graphs]
    for _ in range(rounds):
        for graph, samples in zip(graphs, times, strict=True):
            graph.replay()  # keeps the device busy while the timed replay is queued
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1000)
    return times


def cache_bytes() -> int:
    """The size of the current device's L2 cache."""
    return torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
