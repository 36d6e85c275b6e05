"""TensorRT-LLM itself, where it and a GPU are present. Its LLM class builds an engine from a classic checkpoint."""

import importlib
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from qpipe.config.schema import BenchmarkSettings
from qpipe.support.files import Json, read_json
from qpipe.support.gpu import Gpu, find_gpu
from qpipe.targets import timings
from qpipe.targets.gpus import FIRST_WITH_FP8
from qpipe.targets.tensorrt_llm.classes import ONLY_IN_VLLM

TOKENIZER = "tokenizer"  # a classic build's folder for it
Generate = Callable[[list[int], int], list[int]]


def installed() -> str | None:
    try:
        return version("tensorrt_llm")
    except PackageNotFoundError:
        return None


def programs() -> str:
    gpu = find_gpu()
    return f"{installed()} on {gpu}" if installed() and isinstance(gpu, Gpu) else ""


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", installed() or "")[:2]))


def obstacle(build: Path, options: Json) -> str | None:
    """Why TensorRT-LLM cannot run the build on this machine."""
    if not installed():
        return "it is not installed"
    if not isinstance(gpu := find_gpu(), Gpu):
        return gpu
    config, ranks = read_json(build / "config.json"), options["tp"] * options["pp"]
    recipe = config.get("quantization") or config.get("quantization_config", {})
    if options["layout"] == "classic" and _release() >= (1, 3):
        return "releases from 1.3 read no classic checkpoint"
    if config.get("model_type") in ONLY_IN_VLLM:
        return "it has no class for this model in the unified layout"
    if gpu.architecture < FIRST_WITH_FP8 and (recipe.get("quant_algo") == "FP8" or options["kv_cache"] == "fp8"):
        return f"this machine's {gpu.name} has no FP8"
    return f"the build has {ranks} ranks, and this machine {gpu.count} GPU(s)" if ranks > gpu.count else None


@contextmanager
def opened(build: Path, options: Json, length: int) -> Iterator[Generate]:
    """Gives a function from a prompt and a count to that many greedy tokens."""
    library: Any = importlib.import_module("tensorrt_llm")
    is_classic = options["layout"] == "classic"
    owner = importlib.import_module("tensorrt_llm._tensorrt_engine") if is_classic and _release() >= (1, 0) else library
    llm = owner.LLM(
        model=str(build),
        tokenizer=str(build / TOKENIZER if is_classic else build),
        tensor_parallel_size=options["tp"],
        pipeline_parallel_size=options["pp"],
        max_seq_len=length,
        max_batch_size=1,
    )

    def generate(prompt: list[int], count: int) -> list[int]:
        sampling = library.SamplingParams(max_tokens=count, top_k=1, ignore_eos=True)
        return list(llm.generate([prompt], sampling)[0].outputs[0].token_ids)

    try:
        yield generate
    finally:
        llm.shutdown()


def time_build(build: Path, settings: BenchmarkSettings, threads: int, options: Json) -> Json:
    """An emulation's speed says nothing, so without the runtime there are no figures."""
    if obstacle(build, options):
        return timings.figures("none", threads, settings, {})
    import torch

    start = time.perf_counter()
    with opened(build, options, settings.prompt_tokens + settings.new_tokens) as generate:
        load_seconds = time.perf_counter() - start

        def seconds(count: int) -> float:
            prompt, before = torch.randint(100, (settings.prompt_tokens,)).tolist(), time.perf_counter()
            generate(prompt, count)
            return time.perf_counter() - before

        seconds(2)
        runs = [
            timings.run_of(seconds(1), seconds(settings.new_tokens), settings.new_tokens) for _ in range(settings.runs)
        ]
        free, total = torch.cuda.mem_get_info()  # the runtime's workers are other processes
    timed = timings.mode(load_seconds, runs, total - free)
    return timings.figures("gpu", threads, settings, {"TensorRT-LLM": timed})
