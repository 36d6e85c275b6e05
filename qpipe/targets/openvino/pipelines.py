"""Opening a build in GenAI's two attention modes."""

from pathlib import Path
from typing import Any

import openvino as ov
import openvino_genai as genai

from qpipe.support.files import Json, read_json
from qpipe.targets.openvino import MODEL_FILE, NOT_PAGED, SCAN, graph_file
from qpipe.targets.openvino.vision import has_sdpa_mode

MODES = ("sdpa", "paged")
# By default the CPU plugin computes in BF16 where it can, and rounds activations and the KV cache to 8 bits.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def present_device(device: str) -> str:
    """The device's name in OpenVINO if this machine has one, else the CPU."""
    name = device.upper()
    return name if name == "CPU" or name in {item.split(".")[0] for item in ov.Core().available_devices} else "CPU"


def modes_of(build: Path, device: str) -> tuple[str, ...]:
    graph = graph_file(build).read_bytes()
    can_page = device != "NPU" and b'"ScaledDotProductAttention"' in graph and f'"{NOT_PAGED}"'.encode() not in graph
    if can_page and not (build / MODEL_FILE).is_file() and not has_sdpa_mode(_type_of(build)):
        return MODES[1:]
    return MODES if can_page else MODES[:1]


def _type_of(build: Path) -> str:
    return read_json(build / "config.json")["model_type"]


def open_pipeline(build: Path, mode: str, device: str, threads: int, properties: Json | None = None) -> Any:
    """A plain LLMPipeline falls back from the paged mode with a warning. These settings make a failure an error."""
    options: Json = dict(properties or {})
    if device == "CPU":
        options["INFERENCE_NUM_THREADS"] = threads
    if mode == "paged":
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = 4096
        # Without prefix caching, OpenVINO 2026.4 does not keep a scan's state from one step to the next.
        scheduler.enable_prefix_caching = f'"{SCAN}.'.encode() in graph_file(build).read_bytes()
        options["scheduler_config"] = scheduler
    elif device != "NPU":
        options["ATTENTION_BACKEND"] = "SDPA"
    return (genai.LLMPipeline if (build / MODEL_FILE).is_file() else genai.VLMPipeline)(build, device, **options)


def open_as_npu(build: Path, prompt_tokens: int) -> Any:
    """GenAI's pipeline for NPUs, with its static shapes and its padded cache, but with the CPU's kernels."""
    room = 128 * (prompt_tokens // 128 + 1)
    on_cpu = {"NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE", "INFERENCE_PRECISION_HINT": "f32"}
    return genai.LLMPipeline(build, "NPU", MAX_PROMPT_LEN=room, **on_cpu)


def fixed_length(new_tokens: int, beams: int = 1) -> Any:
    """Greedy or beam search for exactly this many tokens, whatever the model's own settings are."""
    config = genai.GenerationConfig()
    config.max_new_tokens, config.num_beams = new_tokens, beams
    config.ignore_eos, config.apply_chat_template = True, False
    return config
