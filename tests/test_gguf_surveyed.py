"""GGUF builds of the families that have no mapping, in llama.cpp against transformers."""

import re

import numpy as np
import pytest
from gguf import GGUFReader, dequantize

from qpipe.errors import Refusal
from qpipe.evaluate.scores import divergence
from qpipe.targets.gguf import llama_cpp
from qpipe.targets.gguf.families import FAMILIES
from qpipe.targets.gguf.imatrix import read_imatrix
from tests.gguf_builds import WIDE, assert_size_is_foreseen, file_of, gguf, keys_of, to_bfloat16, types_of
from tests.models import edit_json, edit_tensors
from tests.running import CALIBRATED, ROOT, RTN, SMALL, failed_checks, qpipe, refused, report_of
from tests.zoo import FULL, SLIDING, reference_logits, write_tiny

TEXT = "The old mill stands by the river, and its wheel has not turned since the flood took the weir away."
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LLAMA4 = {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "attention_chunk_size": 8192, "floor_scale": 8192}
LLAMA4 |= {"layer_types": ["chunked_attention"] * 3 + ["full_attention"]}
FALCON = {"embedding_multiplier": 5.6, "lm_head_multiplier": 0.8, "mlp_multipliers": [0.7, 0.5], "key_multiplier": 0.6}
FALCON |= {"attention_in_multiplier": 1.2, "attention_out_multiplier": 0.8, "ssm_in_multiplier": 1.25}
FALCON |= {"ssm_multipliers": [0.7, 0.9, 1.2, 1.4, 0.6], "ssm_out_multiplier": 0.6, "mamba_norm_before_gate": False}
FALCON |= {"mamba_d_ssm": 256, "mamba_d_head": 32}
GEMMA3N = {"num_hidden_layers": 25, "num_kv_shared_layers": 5, "layer_types": ([SLIDING] * 4 + [FULL]) * 5}
GEMMA3N |= {"activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15, "intermediate_size": [256] * 25, "hidden_size": 64}
GEMMA3N |= {"laurel_rank": 64, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 100}
INDEXERS = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"], "index_topk": 128}
INDEXERS |= {"mlp_layer_types": ["dense", "sparse", "sparse"], "index_head_dim": 128}
CASES = {  # the type, and changes to its config
    **{name: (name, {}) for name in ("cohere2", "glm4", "glm4_moe", "glm4_moe_lite", "granite", "lfm2", "lfm2_moe")},
    **{name: (name, {}) for name in ("minimax_m2", "ministral3", "olmo2", "olmo3", "gemma4_text")},
    **{name: (name, {}) for name in ("idefics3", "internvl", "mistral3", "qwen2_5_vl")},
    **{name: (name, {"text_config": {"head_dim": 128}}) for name in ("qwen3_vl", "qwen3_vl_moe")},
    **{name: (name, DELTA) for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    "deepseek_v3": ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "deepseek_v3 with plain queries": ("deepseek_v3", {"q_lora_rank": None}),
    "gemma4 with experts": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "smollm3": (
        "smollm3",
        {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "layer_types": ["full_attention"] * 4},
    ),
    "llama4": ("llama4", {"text_config": LLAMA4 | {"interleave_moe_layer_step": 2, "moe_layers": [1, 3]}}),
    "falcon_h1": ("falcon_h1", FALCON),
    "falcon_h1, tied": (
        "falcon_h1",
        FALCON | {"tie_word_embeddings": True, "mamba_rms_norm": True, "mamba_n_groups": 2},
    ),
    "gemma3n_text": ("gemma3n_text", GEMMA3N),
    "glm_moe_dsa": ("glm_moe_dsa", INDEXERS),
    "kimi_linear": ("kimi_linear", {}),
    "mistral4": ("mistral3", {"text_config": {"model_type": "mistral4"}}),
    "gpt_oss": ("gpt_oss", {"rope_parameters": YARN}),
    "granite with a gain": ("granite", {"rope_parameters": YARN | {"attention_factor": 1.5}, "logits_scaling": 0.7}),
    "granitemoehybrid": ("granitemoehybrid", {"layer_types": ["mamba", "attention"], "num_hidden_layers": 2}),
    "granite 4, dense": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"], "num_hidden_layers": 2, "num_local_experts": 0},
    ),
    "granite 4, no Mamba": (
        "granitemoehybrid",
        {
            "layer_types": ["attention"] * 2,
            "num_hidden_layers": 2,
            "num_local_experts": 0,
            "position_embedding_type": "rope",
        },
    ),
    "nemotron_h": ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "attention"]}),
    "nemotron_h with experts": ("nemotron_h", {"layers_block_type": ["mamba", "moe", "attention"]}),
}


def source_of(case, folder):
    source = write_tiny(CASES[case][0], folder / "m", **CASES[case][1])
    if case == "gemma3n_text":
        edit_tensors(source, _calm)
    return source


def _calm(tensors):
    """llama.cpp's sparsity divides a variance by n - 1, and the class by n. 25 narrow random blocks magnify that."""
    tensors.update({name: own * 0.2 for name, own in tensors.items() if re.search(r"\.(q_norm|post_)", name)})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_transformers_logits(case, tmp_path):
    build = gguf(source := source_of(case, tmp_path), "quant=none", "model.text_only=true")
    tokens, logits = llama_cpp.logits(file_of(build), TEXT, 256, 1, build.root)
    assert build.plan.info.spec is None and len(tokens) > 64  # past every window
    assert divergence(reference_logits(source, tokens.astype(np.int64)), logits) < 1e-5
    assert_size_is_foreseen(build)


@pytest.mark.parametrize("case", ["deepseek_v3", "qwen3_5_text", "granitemoehybrid", "gemma4_text"])
def test_the_solver_beats_plain_rounding_in_llama_cpp(case, tmp_path):
    source, words = source_of(case, tmp_path), ("quant=q4_0", "verify.max_kl=9")
    plain, solved = (gguf(source, *words, *own).verify() for own in ([RTN], CALIBRATED))
    assert failed_checks(plain) == failed_checks(solved) == {} and solved["kl"] < plain["kl"]


def test_a_matrix_whose_inputs_move_gets_short_blocks_and_keeps_its_importance(tmp_path):
    wide = DELTA | {"linear_num_value_heads": 8, "hidden_size": 256}
    source, text = write_tiny("qwen3_5_text", tmp_path / "m", **wide), f"calib.source={ROOT / 'LICENSE'}"
    build = gguf(source, "quant=q4_k_m", "quant.method=imatrix", "target.save_imatrix=true", text, "verify.max_kl=9")
    assert [types_of(build)[f"blk.0.{name}.weight"] for name in ("ssm_out", "attn_gate")] == ["Q5_0", "Q4_K"]
    assert failed_checks(build.verify()) == {}
    layer = "model.layers.0.linear_attn.out_proj"
    stored = read_imatrix(build.folder / "imatrix.gguf", build.plan.info, {layer})[layer]
    np.testing.assert_allclose(stored, build.model.stored(f"{layer}.importance"), rtol=1e-5)
    assert failed_checks(gguf(source, "quant=q4_k_m", "quant.bits_per_weight=6", *CALIBRATED).verify()) == {}


def test_a_size_limit_counts_the_tensors_that_llama_cpp_needs_repeated_or_padded(tmp_path):
    source = source_of("gemma3n_text", tmp_path)
    least = refused(source, "target=gguf", "quant=q4_0", "quant.max_size=1kB").split("set quant.max_size=")[1]
    limit = int(1e6 * float(least.split("MB")[0])) + 200_000
    build = gguf(source, "quant=q4_0", f"quant.max_size={limit}", "calib.samples=2", "calib.seq_len=32")
    assert 0.98 * limit < file_of(build).stat().st_size <= limit


def test_yarn_that_llama_cpp_rounds_is_noted_and_counts_against_quality_alone(tmp_path):
    source = write_tiny("gpt_oss", tmp_path / "m", rope_parameters=YARN | {"truncate": False})
    verdict = (build := gguf(source, "quant=none", "verify.max_kl=9")).verify()
    assert "rounds the ends of YaRN's ramp" in " ".join(build.plan.notes)
    assert failed_checks(verdict) == {} and verdict["kl"] > 1e-5


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("olmo2", {"hidden_act": "gelu"}, "it has hidden_act=gelu"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "it has swiglu_limit=3.0"),
        ("granite", {"rope_parameters": YARN | {"beta_fast": 8}}, "betas of its own"),
        ("gemma3n_text", {"final_logit_softcapping": 5.0}, "it has final_logit_softcapping=5.0"),
        ("gemma3n_text", {"activation_sparsity_pattern": [0.0] * 25}, "another sparsity"),
        ("falcon_h1, tied", {"mamba_norm_before_gate": True}, "a norm before Mamba's gate"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(case, changes, cause, tmp_path):
    edit_json((source := source_of(case, tmp_path)) / "config.json", **changes)
    message = refused(source, "quant=q8_0", "target=gguf")
    assert cause in message and "compressed_tensors" in message


@pytest.mark.parametrize("kind", ["deepseek_v32", "deepseek_v4", "lfm3", "muse_glimmer", "qwen4_exp"])
def test_a_type_that_llama_cpp_lacks_is_refused_as_such(kind, tmp_path):
    message = refused(write_tiny(kind, tmp_path / "m"), "quant=q8_0", "target=gguf")
    assert f"has no architecture for {kind}" in message and "mapping" not in message


@pytest.mark.parametrize("recipe", ["q4_k_m", "q2_k", "int4_sym"])
def test_multipliers_go_into_the_scales(recipe, tmp_path):
    source = write_tiny("falcon_h1", tmp_path / "m", **FALCON | WIDE)
    build = gguf(source, f"quant={recipe}", RTN, "verify.max_kl=9", "verify.samples=1")
    (stored,) = (own for own in GGUFReader(file_of(build)).tensors if own.name == "blk.0.attn_k.weight")
    wanted = build.model.floats("model.layers.0.self_attn.k_proj.weight") * 1.2 * 0.6
    np.testing.assert_allclose(dequantize(stored.data, stored.tensor_type), wanted, atol=np.abs(wanted).max() / 500)
    assert failed_checks(build.verify()) == {}


def test_a_plain_mlp_after_experts_is_refused(tmp_path):
    source = write_tiny("glm_moe_dsa", tmp_path / "m", **INDEXERS | {"mlp_layer_types": ["dense", "sparse", "dense"]})
    assert "a plain MLP after a block with experts" in refused(source, "quant=q8_0", "target=gguf")


def test_multiplied_floats_keep_their_size_and_an_overflow_is_refused(tmp_path):
    edit_tensors(source := source_of("falcon_h1", tmp_path), to_bfloat16)
    build = gguf(source, "quant=none")
    assert [types_of(build)[f"blk.0.ffn_{own}.weight"] for own in ("gate", "up")] == ["F16", "BF16"]
    assert build.verify()["kl"] < 1e-4
    edit_json(source / "config.json", key_multiplier=1e9)
    with pytest.raises(Refusal, match="times its multiplier is too large"):
        gguf(source, "quant=none")


def test_an_indexer_is_verified_as_far_as_it_keeps_every_key(tmp_path):
    build = gguf(write_tiny("glm_moe_dsa", tmp_path / "m", **INDEXERS | {"index_topk": 40}), "quant=none")
    verdict, keys = build.verify(), keys_of(file_of(build))
    assert "right only up to 40 tokens" in " ".join(build.plan.notes) and keys["glm-dsa.context_length"][0] > 40
    assert failed_checks(verdict) == {} and verdict["kl"] < 1e-5


def test_the_command_builds_one_and_the_docs_list_them_all(tmp_path):
    words = (f"model={source_of('lfm2', tmp_path)}", *SMALL, "quant=q8_0", "target=gguf", "output=out")
    assert "passed in llama.cpp" in qpipe(*words).stdout and report_of("out")["benchmark"]["modes"]
    assert all(f"`{name}`" in (ROOT / "docs/gguf.md").read_text("utf-8") for name in FAMILIES)
