"""Speed and memory by llama-bench, with llama.cpp's default settings, on the CPU."""

import json
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

from qpipe.config.schema import BenchmarkSettings
from qpipe.errors import failure
from qpipe.support import machine
from qpipe.support.files import Json
from qpipe.support.processes import exit_with_parent
from qpipe.targets.gguf import llama_cpp


def time_build(build: Path, settings: BenchmarkSettings, threads: int) -> Json:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), exit_with_parent
    ) as pool:  # for its children's peak
        try:
            timed = pool.submit(_time, llama_cpp.first_file(build), settings, threads).result()
        except RuntimeError as error:
            raise failure(str(error), "stop with until=verify.") from None
    return {
        "device": "cpu",
        "cpu": machine.cpu_name(),
        "threads": threads,
        **asdict(settings),
        "modes": {"default": timed},
    }


def _time(file: Path, settings: BenchmarkSettings, threads: int) -> Json:
    def bench(prompt: int, new: int, *more: str | int) -> list[float]:
        out, _ = llama_cpp.run(
            "llama-bench", file, "-p", prompt, "-n", new, "-t", threads, "-ngl", 0, "-o", "json", *more
        )
        return [statistics.median(row["samples_ns"]) / 1e9 for row in json.loads(out)]

    start = time.perf_counter()
    (one_token,) = bench(0, 1, "-r", 1, "--no-warmup")
    load_seconds = time.perf_counter() - start - one_token
    prompt_seconds, new_seconds = bench(settings.prompt_tokens, settings.new_tokens, "-r", settings.runs)
    return {
        "load_seconds": round(load_seconds, 3),
        "first_token_seconds": round(prompt_seconds, 4),
        "tokens_per_second": round(settings.new_tokens / new_seconds, 2),
        "peak_memory_bytes": 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
    }
