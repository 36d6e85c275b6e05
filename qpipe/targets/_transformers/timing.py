"""Speed and memory in qpipe's torch runtime, with fused layers; a float model's, in transformers."""

import time
from pathlib import Path

from qpipe.config.schema import BenchmarkSettings
from qpipe.support import machine
from qpipe.support.files import Json
from qpipe.targets import timings
from qpipe.targets._transformers.outside import torch_device


def time_build(build: Path, settings: BenchmarkSettings, device: str, threads: int, trusted: bool) -> Json:
    """The stage's process is a fresh one, so its peak memory is the runtime's."""
    import torch
    from transformers import AutoConfig

    from qpipe.model.classes import auto_class
    from qpipe.runtime.greedy import greedy_tokens
    from qpipe.runtime.loading import activation_type, from_quantized
    from qpipe.runtime.stored import StoredModel

    torch.set_num_threads(threads)
    device, start = torch_device(device), time.perf_counter()
    if is_float := not StoredModel(str(build), "", {}).settings():
        config = AutoConfig.from_pretrained(build, trust_remote_code=trusted)
        dtype = activation_type(None, config.to_dict(), device == "cuda")
        model = auto_class(config, trusted).from_pretrained(
            build, config=config, dtype=dtype, use_kernels=False, trust_remote_code=trusted
        )
        model.to(device)
    else:
        model = from_quantized(
            build, device=device, inject_fused_attention=True, inject_fused_mlp=True, trust_remote_code=trusted
        )
    load_seconds = time.perf_counter() - start

    def run(new_tokens: int) -> tuple[float, float]:
        prompt = torch.randint(len(model.get_input_embeddings().weight), (settings.prompt_tokens,)).tolist()
        times = [time.perf_counter()]
        greedy_tokens(model, prompt, new_tokens, lambda: times.append(time.perf_counter()))
        return times[1] - times[0], (new_tokens - 1) / (times[-1] - times[1])

    run(2)  # compiles and tunes the kernels
    runs = [run(settings.new_tokens) for _ in range(settings.runs)]
    memory = torch.cuda.max_memory_allocated() if device == "cuda" else machine.peak_memory()
    modes = {"transformers" if is_float else "qpipe's torch runtime": timings.mode(load_seconds, runs, memory)}
    return timings.figures("gpu" if device == "cuda" else "cpu", threads, settings, modes)
