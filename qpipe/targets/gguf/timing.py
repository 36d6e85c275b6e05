"""Speed and memory by llama-bench, with llama.cpp's default settings, on the CPU."""

import json
import time
from pathlib import Path

from qpipe.config.schema import BenchmarkSettings
from qpipe.errors import failure
from qpipe.support import machine
from qpipe.support.files import Json
from qpipe.support.processes import in_fresh_process
from qpipe.targets import timings
from qpipe.targets.gguf import llama_cpp


def time_build(build: Path, settings: BenchmarkSettings, threads: int) -> Json:
    try:
        timed = in_fresh_process(_time, llama_cpp.first_file(build), settings, threads)  # for its children's peak
    except RuntimeError as error:
        raise failure(str(error), "stop with until=verify.") from None
    return timings.figures("cpu", threads, settings, {"default": timed})


def _time(file: Path, settings: BenchmarkSettings, threads: int) -> Json:
    def bench(prompt: int, new: int, *more: str | int) -> list[list[float]]:
        out, _ = llama_cpp.run(
            "llama-bench", file, "-p", prompt, "-n", new, "-t", threads, "-ngl", 0, "-o", "json", *more
        )
        return [[own / 1e9 for own in row["samples_ns"]] for row in json.loads(out)]

    start = time.perf_counter()
    ((one_token,),) = bench(0, 1, "-r", 1, "--no-warmup")
    load_seconds = time.perf_counter() - start - one_token
    prompt_seconds, new_seconds = bench(settings.prompt_tokens, settings.new_tokens, "-r", settings.runs)
    runs = [(first, settings.new_tokens / rest) for first, rest in zip(prompt_seconds, new_seconds, strict=True)]
    return timings.mode(load_seconds, runs, machine.childrens_peak_memory())
