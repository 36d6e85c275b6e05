"""Speed and memory in GenAI with its default settings. Each mode is timed in a fresh process."""

import time
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

from qpipe.config.schema import BenchmarkSettings
from qpipe.support import machine
from qpipe.support.files import Json
from qpipe.support.processes import in_fresh_process
from qpipe.support.progress import track
from qpipe.targets import timings
from qpipe.targets.openvino.pipelines import fixed_length, modes_of, open_pipeline, present_device


def time_build(build: Path, settings: BenchmarkSettings, device: str, threads: int) -> Json:
    device, modes = present_device(device), {}
    for mode in track(modes_of(build, device), "benchmark"):
        modes[mode] = in_fresh_process(_time_mode, build, mode, settings, device, threads)
    return timings.figures(device.lower(), threads, settings, modes)


def _time_mode(build: Path, mode: str, settings: BenchmarkSettings, device: str, threads: int) -> Json:
    start = time.perf_counter()
    pipeline = open_pipeline(build, mode, device, threads)
    load_seconds = time.perf_counter() - start
    words = pipeline.get_tokenizer().encode("A river runs past the old mill and on to the sea.").input_ids.data[0]

    def run(number: int, new_tokens: int) -> tuple[float, float]:
        prompt = np.resize(np.roll(words, number), (1, settings.prompt_tokens))  # new each time: no cache can help
        takes_ids = isinstance(pipeline, genai.LLMPipeline)
        given = ov.Tensor(prompt) if takes_ids else pipeline.get_tokenizer().decode(prompt[0].tolist())
        metrics = pipeline.generate(given, generation_config=fixed_length(new_tokens)).perf_metrics
        return metrics.get_ttft().mean / 1000, 1000 / metrics.get_tpot().mean

    run(0, 2)  # the first call compiles kernels and repacks weights
    runs = [run(number + 1, settings.new_tokens) for number in range(settings.runs)]
    return timings.mode(load_seconds, runs, machine.peak_memory())
