"""The form of every target's benchmark figures."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict

from qpipe.config.schema import BenchmarkSettings
from qpipe.support import machine
from qpipe.support.files import Json

_RANGE = "speed_range"


def memory_to_time(size: float) -> float:
    """Weights of this size. Some runtimes hold a repacked copy beside the mapped file."""
    return 0.5e9 + 2 * size


def mode(load_seconds: float, runs: Sequence[tuple[float, float]], memory: int) -> Json:
    """Each run has its seconds to the first token, and its tokens a second after that."""
    first_tokens, speeds = zip(*runs, strict=True)
    return {
        "load_seconds": round(load_seconds, 3),
        "first_token_seconds": round(statistics.median(first_tokens), 4),
        "tokens_per_second": round(statistics.median(speeds), 2),
        _RANGE: [round(min(speeds), 2), round(max(speeds), 2)],
        "peak_memory_bytes": memory,
    }


def run_of(first: float, whole: float, new_tokens: int) -> tuple[float, float]:
    """From the seconds for one token, and for all."""
    return first, (new_tokens - 1) / max(whole - first, 1e-9)


def figures(device: str, threads: int, settings: BenchmarkSettings, modes: dict[str, Json]) -> Json:
    """A stored mode holds numbers only, so the slowest and the fastest run stand apart."""
    place = {"device": device, "cpu": machine.cpu_name(), "threads": threads}
    ranges = {name: own.pop(_RANGE) for name, own in modes.items()}
    return {**place, **asdict(settings), "modes": modes, "speed_ranges": ranges}
