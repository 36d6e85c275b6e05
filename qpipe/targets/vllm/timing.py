"""Speed in vLLM, with its compiled kernels and its default settings. Stand-ins are not timed."""

import tempfile
from dataclasses import asdict
from pathlib import Path

from qpipe.config.schema import BenchmarkSettings, TargetSettings
from qpipe.errors import failure
from qpipe.support.files import Json
from qpipe.targets import timings
from qpipe.targets.vllm import environment
from qpipe.targets.vllm.jobs import loading_job, running_job


def time_build(build: Path, settings: BenchmarkSettings, target: TargetSettings, threads: int, trusted: bool) -> Json:
    vllm = environment.find()
    if not (vllm and vllm.device):
        return timings.figures(target.device, threads, settings, {})
    with tempfile.TemporaryDirectory() as folder:
        job = loading_job(build, Path(folder), target, settings.prompt_tokens + settings.new_tokens, trusted)
        (found,) = environment.ask(vllm, [running_job(vllm, job) | {"timed": asdict(settings)}], threads)
    if "error" in found:
        raise failure(f"vLLM could not time the build: {found['error']}", "stop with until=verify.")
    runs = [timings.run_of(first, whole, settings.new_tokens) for first, whole in found["seconds"]]
    mode = timings.mode(found["load_seconds"], runs, found["memory"])
    return timings.figures("cpu" if vllm.device == "CPU" else "gpu", threads, settings, {"vLLM": mode})
