"""The form of every target's benchmark figures."""

from dataclasses import asdict

from qpipe.config.schema import BenchmarkSettings
from qpipe.support import machine
from qpipe.support.files import Json


def mode(load_seconds: float, first_token_seconds: float, tokens_per_second: float, memory: int) -> Json:
    return {
        "load_seconds": round(load_seconds, 3),
        "first_token_seconds": round(first_token_seconds, 4),
        "tokens_per_second": round(tokens_per_second, 2),
        "peak_memory_bytes": memory,
    }


def figures(device: str, threads: int, settings: BenchmarkSettings, modes: dict[str, Json]) -> Json:
    return {"device": device, "cpu": machine.cpu_name(), "threads": threads, **asdict(settings), "modes": modes}
