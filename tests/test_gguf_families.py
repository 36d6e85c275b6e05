"""Every family that llama.cpp runs: unquantized there against transformers, and read back as a source."""

import numpy as np
import pytest
from gguf import GGUFReader

from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.targets.gguf import llama_cpp
from tests.families import logits_of, new_model, saved
from tests.gguf_builds import assert_size_is_foreseen, file_of, gguf
from tests.logits import TOKENS, assert_streams
from tests.models import edit_tensors
from tests.running import Build, failed_checks, plan_of, refused
from tests.test_architectures import ROPES
from tests.test_older_types import LLAMA, fuse, rewritten

TEXT = "Forty quick zebras jog by; the old mill waves."
USUAL_SCALE, NO_WINDOW = {"query_pre_attn_scalar": 32}, {"sliding_window": None}
CASES = {  # the architecture that it is written as, and changes to the case in tests/families.py
    "llama": ("llama", {"head_dim": 32, "attention_bias": True, "mlp_bias": True}),
    **{
        f"llama {name}": ("llama", {"rope_parameters": {"rope_type": name, "rope_theta": 500.0, **rope}})
        for name, rope in ROPES.items()
    },
    "mistral": ("llama", {"tie_word_embeddings": True, "sliding_window": 128}),
    "mixtral": ("llama", NO_WINDOW),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen3", {"attention_bias": False}),
    "qwen3_moe": ("qwen3moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "gemma2": ("gemma2", USUAL_SCALE),
    "gemma3_text": ("gemma3", USUAL_SCALE),
    "phi3": ("phi3", NO_WINDOW),
    "phi3 longrope, partial": ("phi3", {}),
    "starcoder2": ("starcoder2", NO_WINDOW),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
    "gpt_bigcode": ("starcoder", {}),
    "gpt_bigcode one head a query": ("gpt2", {}),
    "gpt_neox": ("gptneox", {"tie_word_embeddings": True}),
    "gpt_neox sequential": ("gptneox", {}),
    "bloom": ("bloom", {}),
    "falcon": ("falcon", {}),
    "falcon 40b": ("falcon", {}),
}


def assert_runs_as(build, reference):
    tokens, logits = llama_cpp.logits(file_of(build), TEXT, 256, 1, build.root)
    assert tokens.tolist() == load_tokenizer(build.plan.source.folder)(TEXT).input_ids and len(tokens) > 32
    np.testing.assert_allclose(logits, reference(tokens), atol=0.02)  # its GELU is a table in FP16


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_transformers_logits_and_the_file_reads_back(case, tmp_path):
    model = new_model(case, **CASES[case][1])
    build = gguf(saved(model, tmp_path / "m"), "quant=none")
    assert GGUFReader(file_of(build)).fields["general.architecture"].contents() == CASES[case][0]
    assert_runs_as(build, lambda tokens: logits_of(model, tokens))
    assert_size_is_foreseen(build)
    again = gguf(file_of(build), "quant=none")
    first, second = (
        {own.name: own.data.tobytes() for own in GGUFReader(file_of(one)).tensors} for one in (build, again)
    )
    assert first == second
    assert_runs_as(again, lambda tokens: logits_of(model, tokens))
    assert_streams(again, logits_of(model, TOKENS), atol=0.02 if "neox" in case or "falcon" in case else 2e-4)


@pytest.mark.parametrize("layers", [2, 40])
def test_baichuan_is_split_and_at_forty_blocks_has_alibi(layers, tmp_path):
    model = new_model("llama", num_key_value_heads=4, num_hidden_layers=layers)
    config = {"model_type": "baichuan", **LLAMA, "num_hidden_layers": layers, "max_position_embeddings": 256}
    folder = rewritten(model, tmp_path / "m", config)
    edit_tensors(folder, fuse("W_pack"))
    verdict = gguf(folder, "quant=none").verify()
    assert verdict["passed"], failed_checks(verdict)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("opt", "differs in: activation"),
        ("gptj", "no architecture with this model's maths"),
        ("gpt2", "the scale of the scores"),
        ("qwen3", "qwen3, differs in: qkv bias"),
        ("qwen3_moe", "experts in only some blocks"),
    ],
)
def test_what_llama_cpp_cannot_compute_is_refused(case, cause, tmp_path):
    assert cause in refused(saved(new_model(case), tmp_path / "m"), "target=gguf", "quant=q8_0")


def test_a_window_that_llama_cpp_lacks_bounds_the_context(tmp_path):
    folder = saved(new_model("mistral", sliding_window=40), tmp_path / "m")
    assert "context is 40 tokens" in " ".join(plan_of(folder, "target=gguf", "quant=none").notes)
    build = gguf(folder, "quant=none")
    assert GGUFReader(file_of(build)).fields["llama.context_length"].contents() == 40
    assert build.verify()["passed"]


def test_a_gguf_goes_on_to_openvino(tiny):
    verdict = Build(file_of(gguf(tiny, "quant=q8_0", "quant.method=rtn")), "quant=int8").verify()
    assert verdict["passed"], failed_checks(verdict)
