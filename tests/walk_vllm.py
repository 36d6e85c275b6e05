"""Gives vLLM a tiny build of a type in each format. `python -m tests.walk_vllm` records all types, for the plan."""

import os
import re
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

from qpipe.errors import Refusal
from qpipe.plan.walk import read_walk
from qpipe.support.files import read_json, write_json
from qpipe.targets._transformers.vllm_types import TYPES_FILE, WITHOUT_EXPERTS, VllmTypes
from qpipe.targets.vllm import accepts, environment
from tests.running import CALIBRATED, RTN, Build, failed_checks, shortcuts
from tests.vllm_runs import loaded, warm_vllm
from tests.zoo import write_tiny

RECIPES = {"compressed_tensors": "int4_sym", "gptq": "int4_sym", "awq": "int4_asym", "tensorrt_llm": "fp8"}
CHANGES = {  # to the tiny configs: what real ones have, and vLLM relies on
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    f"granitemoehybrid{WITHOUT_EXPERTS}": {"num_local_experts": 0, "num_experts_per_tok": 0},
    "llama4": {"text_config": {"attention_chunk_size": 8192, "floor_scale": 8192}},
    "llama4_text": {"attention_chunk_size": 8192, "floor_scale": 8192},
}
NO_CHAT_MODELS = "bert|bart|bird|blender|data2vec|electra|marian|mvp|pegasus|prophet|former|trocr|whisper|xl[mn]|xmod"
NEEDS_A_GPU = "no stand-in|CPU_MLA|'function' object is not subscriptable|ModuleNotFound|pin_memory|Triton|image proc"
RUNS, LOADS = "runs", "loads"


def _short(error):
    text = re.sub(r"^the runtime failed: |/\S*/|\[type=.*", "", " ".join(error.split()))
    return re.split(r"(?<=\w)\. |, supported| The available|: \{", text)[0][:140].rstrip(". ")


def _loading(build):
    """Nothing is known of a model whose code needs a GPU as it is built, or a processor that the tiny one lacks."""
    error = loaded(build.folder).get("error")
    return None if re.search(NEEDS_A_GPU, str(error)) else _short(error) if error else LOADS


def tried(model_type, name, folder):
    """RUNS, LOADS, the cause of a failure, or None if qpipe does not build it in that format."""
    source = folder / model_type
    source.exists() or write_tiny(model_type.removesuffix(WITHOUT_EXPERTS), source, **CHANGES.get(model_type, {}))
    words = (f"quant={RECIPES[name]}", RTN, *CALIBRATED, "verify.samples=1", "verify.max_kl=9", "verify.images=0")
    try:
        with patch.object(accepts, "check_model"):
            own = ("target=vllm", "target.device=a100") if name == "compressed_tensors" else (f"target={name}",)
            build = Build(source, *own, *words, parent=folder)
    except Refusal:
        return None
    if name != "compressed_tensors":
        return _loading(build)
    with patch.object(accepts, "has_stand_ins", lambda _: True):
        failed = failed_checks(build.verify())
    if "vLLM" not in failed:
        return "its logits are not transformers'" if failed else RUNS
    return _loading(build) if re.search(NEEDS_A_GPU, failed["vLLM"]) else _short(failed["vLLM"])


def record(model_type, results):
    """The other types' entries stay."""
    types = VllmTypes(**read_json(TYPES_FILE) | {"vllm": environment.VERSION})
    types.runs[:] = sorted({*types.runs} - {model_type} | ({model_type} if RUNS in results.values() else set()))
    for name in RECIPES:
        result, loading = results.get(name), {*types.loads[name]} - {model_type}
        types.loads[name] = sorted(loading | ({model_type} if result in (RUNS, LOADS) else set()))
        fails = types.fails[name] | {model_type: None if result in (RUNS, LOADS) else result}
        types.fails[name] = {kind: why for kind, why in sorted(fails.items()) if why}
    write_json(TYPES_FILE, asdict(types))


def main(model_types):
    with shortcuts(), warm_vllm(sys.stderr):
        for model_type in model_types:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["QPIPE_CACHE"], results = f"{folder}/cache", {}
                for name in RECIPES:
                    if not results or results["compressed_tensors"] in (RUNS, LOADS):
                        results[name] = tried(model_type, name, Path(folder))
            record(model_type, results)
            print(model_type, *results.values(), sep=" | ", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [own for own in read_walk().built | CHANGES if not re.search(NO_CHAT_MODELS, own)])
