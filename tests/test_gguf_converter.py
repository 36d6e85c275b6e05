"""Float builds against the files of llama.cpp's own converter: every tensor, and every key of the architecture."""

import json
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGUFReader

from qpipe.targets.gguf.vision import MMPROJ_FILE
from qpipe.targets.gguf.vision.towers import IMAGE_BREAK
from tests import test_gguf_families as mapped
from tests import test_gguf_surveyed as surveyed
from tests import test_gguf_vision as vision
from tests.families import new_model, saved
from tests.gguf_builds import file_of, gguf
from tests.models import edit_json, edit_tensors
from tests.running import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")
CONVERTER = ROOT / ".venv/llama.cpp-converter"
MAPPED = ["llama", "llama llama3", "llama yarn", "mixtral", "qwen2", "qwen3", "gemma2", "gemma3_text", "starcoder2"]
MAPPED += ["phi3 longrope, partial", "falcon 40b", "gpt_bigcode"]
SURVEYED = ["cohere2", "deepseek_v3", "falcon_h1", "gemma4_text", "glm4", "glm4_moe", "gpt_oss", "granite", "lfm2_moe"]
SURVEYED += ["granitemoehybrid", "minimax_m2", "olmo3", "qwen3_next", "qwen3_5_moe_text", "smollm3", "llama4"]
VISION = {  # changes to the tower: the converter finds a projector's layers only up to the number of its blocks
    **{name: {"num_hidden_layers": 3} for name in ("gemma3", "idefics3", "mistral3")},
    **{name: {"depth": 3} for name in ("qwen2_5_vl", "qwen3_vl")},
}
CASES = [*MAPPED, *SURVEYED, *VISION]
AS_RELEASED = {  # settings that the converter needs, and that transformers no longer saves so
    "cohere2": {"rotary_pct": 1.0},
    "falcon_h1": {"head_dim": 32, "lm_head_multiplier": 1.0},  # ours is in the last norm, where a tied head has it too
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "minimax_m2": {"rotary_dim": 32},
    **{name: {"full_attention_interval": 2} for name in ("qwen3_next", "qwen3_5_moe_text")},
}
# Where the converter counts on a default of llama.cpp's, which suits the released models.
ONLY_OURS = {"attention.sliding_window_pattern", "expert_feed_forward_length", "expert_gating_func", "rope.freq_base"}
ONLY_OURS |= {"rope.dimension_sections", "vision.spatial_merge_size", "vision.projector.scale_factor"}
# What repeats the tokens, another key or a default.
ONLY_THEIRS = {"vocab_size", "tensor_data_layout", "attention.rope_pattern", "attention.recurrent_layers"}
OTHERWISE = {
    "mistral3": ["architecture"],  # with Mistral inside, the maths are Llama's
    "phi3 longrope, partial": ["rope.scaling.type"],  # it leaves that to the tensors of factors
}
OFF = {"attention.sliding_window": 0, "final_logit_softcapping": 0, "rope.scaling.type": "none"}  # as if absent


def source_of(case, folder):
    if case in MAPPED:
        source = saved(new_model(case, **mapped.CASES[case][1]), folder / "m")
    else:
        source = (
            surveyed.source_of(case, folder) if case in SURVEYED else vision.source_of(case, folder, **VISION[case])
        )
    edit_json(config := source / "config.json", **AS_RELEASED.get(case, {}))
    if case == "gemma3":
        edit_tensors(source, vision.nest)
    if case == "idefics3":
        inner = json.loads(config.read_text())["text_config"]
        edit_json(config, text_config=inner | {"architectures": ["VLlama3ForCausalLM"]})
    return source


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    assert (CONVERTER / "installed").exists(), "run scripts/setup-llama --converter"
    found = {case: source_of(case, tmp_path_factory.mktemp("converted")) for case in CASES}
    command = [sys.executable, "-I", ROOT / "tests/converting.py", CONVERTER, *found.values()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return found


def contents(path):
    reader = GGUFReader(path)
    kind = reader.fields["general.architecture"].contents()
    keys = {key.removeprefix(f"{kind}."): own.contents() for key, own in reader.fields.items() if key.startswith(kind)}
    if isinstance(period := keys.get("attention.sliding_window_pattern"), int):
        keys["attention.sliding_window_pattern"] = [(at + 1) % period > 0 for at in range(keys["block_count"])]
    for key in ("feed_forward_length", "attention.head_count_kv"):  # llama.cpp takes one number, or one a block
        if isinstance(keys.get(key), int):
            keys[key] = [keys[key]] * keys["block_count"]
    if kind != "clip":
        size = keys.setdefault("attention.key_length", keys["embedding_length"] // keys["attention.head_count"])
        keys = {"attention.value_length": size, "rope.dimension_count": size} | keys
    keys = {key: own for key, own in keys.items() if own != OFF.get(key)}
    return keys | {"architecture": kind}, {own.name: own.data for own in reader.tensors}


def assert_same(ours, theirs, but=()):
    (our_keys, our_tensors), (their_keys, their_tensors) = contents(ours), contents(theirs)
    assert our_tensors.keys() - {IMAGE_BREAK} == their_tensors.keys()  # it loses that row of the embedding
    for name, wanted in their_tensors.items():
        found = our_tensors[name]
        if name == "token_embd.weight" and our_keys["architecture"].startswith("gemma"):
            found = found[: len(wanted)]  # it cuts off the rows past the tokenizer
        np.testing.assert_allclose(found.astype(wanted.dtype), wanted, rtol=1e-5, err_msg=name, strict=True)
    compared = ((our_keys.keys() - ONLY_OURS) | (their_keys.keys() - ONLY_THEIRS)) - set(but)
    assert {key: our_keys.get(key) for key in compared} == {key: their_keys.get(key) for key in compared}


@pytest.mark.parametrize("case", CASES)
def test_a_float_build_is_what_the_converter_writes(case, sources):
    source = sources[case]
    assert not (log := source.with_name("theirs.log")).exists(), log.read_text()
    build = gguf(source, "quant=none", f"model.text_only={case not in VISION}")
    assert_same(file_of(build), source.with_name("theirs.gguf"), OTHERWISE.get(case, ()))
    if case in VISION:
        assert_same(build.folder / MMPROJ_FILE, source.with_name("theirs-mmproj.gguf"))
