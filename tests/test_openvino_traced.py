"""OpenVINO builds of the families that have no mapping, in OpenVINO and GenAI against transformers."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers.models.granite import modeling_granite

from qpipe.errors import Refusal
from qpipe.model import tracing
from qpipe.model.mixing import Mask
from qpipe.support.files import read_json
from qpipe.targets.openvino.glue import try_class
from qpipe.targets.openvino.pipelines import MODES, open_pipeline
from qpipe.targets.trial import Opening
from tests.logits import TOKENS, assert_exports, assert_generates, kernels_of
from tests.running import CALIBRATED, RTN, W8A8, Build, failed_checks, hashes, plan_of, refused
from tests.zoo import reference_logits, write_tiny

pytestmark = pytest.mark.filterwarnings("ignore")

DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
CASES = {  # the type, and changes to its config. `python -m tests.walk_openvino` builds all the others
    **{name: (name, {}) for name in ("cohere2", "deepseek_v3", "gemma3n_text", "gemma4_text", "gpt_oss", "lfm2")},
    **{name: (name, {}) for name in ("ministral3", "qwen2_5_vl", "mamba2")},
    "qwen3_next": ("qwen3_next", DELTA),
    "nemotron_h": ("nemotron_h", {"layers_block_type": ["mamba", "moe", "attention", "mamba"]}),
    "llama4": ("llama4_text", {"attention_chunk_size": 16, "floor_scale": 8, "no_rope_layers": [1, 0]}),
    "laguna": ("laguna", {"num_attention_heads_per_layer": [4, 8]}),
    "OPT-350M's layout": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
}
FUSED = {"deepseek_v3": "GatherMatmul", "gpt_oss": "GatherMatmul", "qwen3_next": "GatedDeltaNet", "cohere2": "RMS"}
SDPA_ONLY = ("llama4", "mamba2", "laguna")


def source_of(case, folder):
    return write_tiny(CASES[case][0], folder / "m", **CASES[case][1])


@pytest.mark.parametrize("case", CASES)
def test_openvino_gives_transformers_logits_in_every_mode(case, tmp_path):
    build = Build(source := source_of(case, tmp_path), "quant=none", "model.text_only=true")
    assert build.plan.info.spec is None
    assert all((mask.window or mask.chunk or 0) < 30 for mask in build.plan.info.mixing.masks)
    assert ("SDPA mode only" in str(build.plan.notes)) == (case in SDPA_ONLY)
    assert_exports(build, reference_logits(source, TOKENS))
    modes = MODES[:1] if case in SDPA_ONLY else MODES
    assert_generates(build, partial(reference_logits, source), modes)
    if case in SDPA_ONLY:  # a plain pipeline must fall back, and not run a graph that has lost a mask
        with pytest.raises(RuntimeError):
            open_pipeline(build.folder, "paged", "CPU", 1)
    assert case not in FUSED or kernels_of(build)[FUSED[case]] > 0


def test_one_block_of_a_kind_is_traced_and_each_reads_its_own_tensors(tmp_path, monkeypatch):
    windows = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    source = write_tiny("olmo3", tmp_path / "m", num_hidden_layers=6, layer_types=windows, sliding_window=8)
    traced, apply = [], tracing._Tracing.apply
    monkeypatch.setattr(tracing._Tracing, "apply", lambda own, *args: traced.append(own.block) or apply(own, *args))
    build = Build(source, "quant=none")
    assert set(traced) == {None, "model.layers.0", "model.layers.2"}
    assert build.plan.info.mixing.masks == (Mask(8), Mask(8), Mask()) * 2
    assert_exports(build, reference_logits(source, TOKENS))


def test_a_block_that_runs_several_times_has_a_cache_for_each(tmp_path):
    build = Build(source := write_tiny("dory", tmp_path / "m"), "quant=none")
    assert len(build.plan.info.mixing.masks) > len(build.plan.info.blocks)
    assert_exports(build, reference_logits(source, TOKENS))


def test_frequencies_that_the_code_switches_are_switched(tmp_path):
    half = read_json(write_tiny("granite", tmp_path / "plain") / "config.json")
    half = half["hidden_size"] // half["num_attention_heads"] // 2
    rope = LONGROPE | {"short_factor": [1.0] * half, "long_factor": [3.0] * half}
    build = Build(source := write_tiny("granite", tmp_path / "m", rope_parameters=rope), "quant=none")
    scorer = build.plan.target.open(Opening(build.folder, None, 1, tmp_path, 64, False)).logits
    for length in (12, 40):
        assert scorer(TOKENS[:length]) == pytest.approx(reference_logits(source, TOKENS[:length]), abs=1e-3)


def test_the_solver_beats_plain_rounding_and_its_bytes_repeat(tmp_path):
    source, words = source_of("deepseek_v3", tmp_path), ("quant=int4_asym", "quant.group_size=32", "verify.max_kl=9")
    plain, solved = (Build(source, *words, *own) for own in ([RTN], CALIBRATED))
    verdicts = plain.verify(), solved.verify()
    assert list(map(failed_checks, verdicts)) == [{}, {}] and verdicts[1]["kl"] < verdicts[0]["kl"]
    assert kernels_of(solved)["GatherMatmul"] > 0
    assert hashes(Build(source, *words, RTN, "threads=2").folder) == hashes(plain.folder)


def test_8_bit_activations_pass_through_a_hybrid(tmp_path):
    assert failed_checks(Build(source_of("nemotron_h", tmp_path), *W8A8, "verify.max_kl=9").verify()) == {}


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("deepseek_v32", "its own mask"),
        ("kimi_linear", "forward in a way of its own"),  # a recurrence that has no operation
        ("roberta", "forward in a way of its own"),  # its positions start at 2
        ("dbrx", "in a loop of its own"),
    ],
)
def test_what_has_no_state_in_the_graph_is_refused_in_the_plan(model_type, reason, tmp_path):
    message = refused(write_tiny(model_type, tmp_path / "m"))
    assert reason in message and "compressed_tensors" in message


def test_the_plan_says_what_genai_and_npus_cannot_do(tmp_path):
    hybrid = source_of("nemotron_h", tmp_path)
    assert "enable_prefix_caching=True" in str(plan_of(hybrid).notes)
    assert "recurrent layers" in refused(hybrid, "target.device=npu")
    assert "needs a mapping" in refused(hybrid, "quant.method=nncf")
    assert "share their keys" in refused(write_tiny("gemma4_text", tmp_path / "g"), "target.device=npu")


def test_code_that_cannot_be_traced_is_refused_before_the_solve(tmp_path, monkeypatch):
    config, norm = read_json(write_tiny("granite", tmp_path / "m") / "config.json"), modeling_granite.GraniteRMSNorm
    monkeypatch.setattr(norm, "forward", lambda _, hidden: hidden if torch.isfinite(hidden).all() else -hidden)
    with pytest.raises(Refusal, match="granite cannot be traced for OpenVINO"):
        try_class(config, None)


def test_the_command_writes_the_same_bytes_whatever_order_a_set_has(tmp_path):
    source = write_tiny("olmo3", tmp_path / "m", layer_types=["sliding_attention", "full_attention"])
    for seed in "12":  # in new interpreters. Its code loops over a set of the layers' types
        words = [sys.executable, "-m", "qpipe", f"model={source}", "quant=int8", "until=export", f"output=out{seed}"]
        env = os.environ | {"PYTHONHASHSEED": seed, "QPIPE_CACHE": str(tmp_path / seed)}
        done = subprocess.run(words, env=env, capture_output=True, text=True)
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert hashes("out1/model") == hashes("out2/model")
