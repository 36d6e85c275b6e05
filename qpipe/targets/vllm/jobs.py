"""The jobs that `driver` takes."""

from pathlib import Path

from qpipe.config.schema import TargetSettings
from qpipe.support.files import Json, read_json
from qpipe.support.gpu import Gpu, find_gpu
from qpipe.targets.vllm.accepts import capability_of
from qpipe.targets.vllm.environment import Installation

_LEAST_CACHE = 2**25


def loading_job(build: Path, folder: Path, target: TargetSettings, length: int, trusted: bool) -> Json:
    """The last of `target.tp` ranks reads its share, as on the target's device."""
    config = read_json(build / "config.json")
    sizes = config.get("text_config") or config
    width = sizes.get("hidden_size") or sizes.get("n_embd") or sizes.get("d_model") or 8192
    blocks = sizes.get("num_hidden_layers") or sizes.get("n_layer") or sizes.get("num_layers") or 64
    folder.mkdir(parents=True, exist_ok=True)
    return {
        "runs": False,
        "build": str(build),
        "folder": str(folder),
        "capability": capability_of(target.device) or None,
        "ranks": target.tp,
        "length": length,
        "cache_bytes": _LEAST_CACHE + 8 * blocks * width * (length + 512),  # twice what attention needs at most
        "trusted": trusted,
    }


def running_job(vllm: Installation, loading: Json) -> Json:
    """On all the ranks if this machine has the GPUs, and else on one."""
    has_ranks = (
        vllm.device not in (None, "CPU") and isinstance(gpu := find_gpu(), Gpu) and gpu.count >= loading["ranks"]
    )
    return loading | {"runs": True, "ranks": loading["ranks"] if has_ranks else 1}
