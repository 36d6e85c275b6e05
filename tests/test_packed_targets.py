"""GPTQ, AWQ and compressed-tensors builds, in the outside loaders and in qpipe's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from qpipe.checkpoint.words import pack_words, unpack_words
from qpipe.plan.keys import stage_inputs
from qpipe.targets._transformers import outside, tensor_files
from tests.models import edit_json, edit_tensors, make_model
from tests.packed_builds import (
    WIDE,
    assert_near,
    built,
    config_of,
    expected_of,
    family,
    loaded,
    logits,
    tensors_in,
    verified,
)
from tests.running import CALIBRATED, W8A8, failed_checks, hashes, plan_of, refused
from tests.test_solver import kl

ANY_ERROR = "verify.max_kl=9"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("packed") / "wide", attention_bias=True, **WIDE)


def in_outside_loader(build):
    verdict = verified(build)
    assert "outside loader" in [check["name"] for check in verdict["fidelity"]["checks"]]
    assert "qpipe" not in verdict["runtime"] and verdict["sample"]["text"]
    return verdict


@given(st.sampled_from([2, 3, 4, 8]), st.integers(1, 70), st.integers(0, 2**16))
def test_words_are_one_stream_of_bits(bits, count, seed):
    codes = np.random.default_rng(seed).integers(2**bits, size=(2, count), dtype=np.uint8)
    words = pack_words(codes, bits)
    assert words.shape == (2, -(-count * bits // 32)) and np.array_equal(unpack_words(words, bits, count), codes)
    assert int.from_bytes(words[1].tobytes(), "little") == sum(
        int(code) << bits * at for at, code in enumerate(codes[1])
    )


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("gptq", "quant=int4_sym quant.method=corrected"),
        ("gptq", "quant=int4_asym quant.group_size=32 target.gptq_v2=true"),
        ("gptq", "quant=int3_sym quant.method=corrected"),
        ("gptq", "quant=int8 quant.group_size=32"),
        ("gptq", "quant=int8 quant.symmetric=false"),
        ("compressed_tensors", "quant=int3_sym"),
        ("compressed_tensors", "quant=int2_asym"),
        ("gptq", "quant=int2_asym quant.group_size=32 quant.method=corrected"),
        ("gptq", "quant=int8 quant.ignored=[layers.0.mlp]"),
        ("gptq", "quant.ignored=[o_proj]"),
        ("awq", "quant=int4_asym quant.method=awq quant.ignored=[layers.1.self_attn]"),
        ("awq", "quant=int4_sym quant.group_size=64"),
        ("compressed_tensors", "quant=int4_sym quant.ignored=[down_proj]"),
        ("compressed_tensors", "quant=int4_asym quant.group_size=32"),
        ("compressed_tensors", "quant=int8"),
        ("compressed_tensors", "quant.bits_per_weight=8 quant.method=gptq"),
        ("compressed_tensors", f"{' '.join(W8A8)} quant.method=smoothquant"),
        ("compressed_tensors", "quant=fp8 quant.method=auto"),
    ],
)
def test_recipes_run_in_the_outside_loader(wide, target, words):
    build = built(wide, target, *words.split(), ANY_ERROR)
    in_outside_loader(build)
    assert "lm_head" not in build.model.layers and tensors_in(build.folder)["lm_head.weight"].dtype == torch.bfloat16
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (build.folder / name).read_bytes() == (wide / name).read_bytes()


@pytest.mark.parametrize(
    ("case", "target", "recipe"),
    [
        *((case, "gptq", "int4_sym") for case in ("gpt2", "gemma3_text", "phi3", "opt", "falcon 40b", "gpt_bigcode")),
        *((case, "awq", "int4_asym") for case in ("gpt2", "starcoder2", "gpt_neox", "bloom")),
        *((case, "compressed_tensors", "int4_sym") for case in ("qwen3", "gemma2", "gptj", "mixtral")),
        ("gpt2", "gptq", "int4_asym"),
    ],
)
def test_families_run_in_the_outside_loader(case, target, recipe, tmp_path):
    in_outside_loader(built(family(case, tmp_path), target, f"quant={recipe}", "quant.method=awq"))


@pytest.mark.parametrize(
    ("case", "target"), [("qwen3_moe", "gptq"), ("mixtral", "awq"), ("gpt2", "compressed_tensors")]
)
def test_what_the_outside_loader_lacks_is_said_and_runs_in_qpipes(case, target, tmp_path):
    build = built(family(case, tmp_path), target)
    assert any(note.startswith("WARNING") and "cannot load" in note for note in build.plan.notes)
    assert verified(build)["runtime"].startswith("qpipe's torch runtime")


def test_compressed_tensors_own_decoder_gives_gpt2_the_same_logits(tmp_path):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from transformers import AutoModelForCausalLM

    build = built(source := family("gpt2", tmp_path), "compressed_tensors", "quant=int4_asym")
    scheme = QuantizationConfig.model_validate(config_of(build)["quantization_config"]).config_groups["group_0"]
    model, stored = AutoModelForCausalLM.from_pretrained(source, use_kernels=False).eval(), tensors_in(build.folder)
    for name in build.model.layers:
        own = {key.removeprefix(f"{name}."): value for key, value in stored.items() if key.startswith(f"{name}.weight")}
        own["weight_scale"] = own["weight_scale"].float()
        model.get_submodule(name).weight.data = PackedQuantizationCompressor.decompress(own, scheme)["weight"].T
    assert_near(logits(loaded(build.folder)), logits(model))


def test_without_the_library_the_report_names_qpipes_runtime(wide, monkeypatch):
    monkeypatch.setattr(outside.Loader, "versions", None)
    build = built(wide, "gptq")
    assert any("extra `gptq`" in note for note in plan_of(wide, "target=gptq").notes)
    assert verified(build)["runtime"].startswith("qpipe's torch runtime")


def test_a_zero_point_of_zero_survives_the_first_format(tmp_path):
    model = make_model(tmp_path / "m", **WIDE)
    edit_tensors(model, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][:9, :64].abs_())
    build = built(model, "gptq", "quant=int4_asym", "quant.group_size=32", ANY_ERROR)
    assert (build.model.tensor("model.layers.0.mlp.up_proj.weight").zeros == 0).sum() >= 18
    assert config_of(build, "quantize_config.json") == config_of(build)["quantization_config"]
    assert config_of(build)["quantization_config"].items() >= {"checkpoint_format": "gptq", "desc_act": False}.items()
    in_outside_loader(build)


def test_symmetric_gptq_has_the_words_that_marlin_expects(wide):
    build = built(wide, "gptq", "quant.method=corrected")
    stored = tensors_in(build.folder)
    assert (stored["model.layers.0.mlp.down_proj.qzeros"] == 0x77777777).all()
    assert stored["model.layers.0.mlp.down_proj.g_idx"].tolist() == [0] * 128 + [1] * 128
    assert not any("Marlin" in note for note in build.plan.notes)


@pytest.mark.parametrize(("fault", "caught"), [("codes", "logits"), ("label", "logits"), ("ignored", "outside loader")])
def test_a_wrong_export_fails_verification(wide, fault, caught):
    build = built(wide, "gptq")
    stored, settings = tensors_in(build.folder), config_of(build)["quantization_config"]
    if fault == "codes":
        stored["model.layers.1.mlp.up_proj.qweight"] = stored["model.layers.1.mlp.up_proj.qweight"].flip(0)
        save_file({name: own.clone() for name, own in stored.items()}, build.folder / "model.safetensors")
    elif fault == "label":
        edit_json(build.folder / "quantize_config.json", checkpoint_format="gptq_v2")
    else:
        edit_json(
            build.folder / "config.json", quantization_config=settings | {"modules_in_block_to_quantize": [["up_proj"]]}
        )
    assert caught in failed_checks(build.verify())


@pytest.mark.parametrize("words", [("quant=int4_sym", *CALIBRATED), ("quant=int4_asym", "quant.method=rtn")])
def test_every_target_with_these_grids_has_one_quantize_stage(wide, words):
    targets = [
        "openvino",
        "gptq",
        "awq",
        "compressed_tensors",
        *(["tensorrt_llm"] if "quant=int4_sym" in words else []),
    ]
    first, *rest = (
        stage_inputs(plan_of(wide, *words, f"target={own}"), ("load", "calibrate", "quantize")) for own in targets
    )
    assert all(own == first for own in rest)


def test_shards_hold_the_same_model_and_repeat(wide, monkeypatch):
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 120_000)
    first, second = (built(wide, "gptq", f"threads={threads}") for threads in (1, 3))
    assert len(list(first.folder.glob("model-*.safetensors"))) > 2 and hashes(first.folder) == hashes(second.folder)
    assert_near(logits(loaded(first.folder)), expected_of(first))
    in_outside_loader(first)


@pytest.mark.parametrize("recipe", ["int2_asym", "int3_sym"])
def test_the_solver_beats_rounding_below_four_bits(wide, recipe):
    plain, solved = (kl(wide, "target=gptq", f"quant={recipe}", f"quant.method={own}") for own in ("rtn", "corrected"))
    assert solved < 0.7 * plain


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("target=gptq quant=none", "has none"),
        ("target=gptq quant=q4_k_m", "set target=gguf"),
        ("target=gptq quant=fp8", "integer weights and nothing else"),
        ("target=gptq quant.all_layers=true", "keep the embedding and the head float"),
        ("target=gptq quant.ratio=0.5", "one precision"),
        ("target=gptq quant.ignored=[k_proj]", "runtimes fuse"),
        ("target=gptq quant.ignored=[layers]", "no layer to quantize"),
        ("target=gptq quant.group_size=8", "16 or more"),
        ("target=gptq target.device=npu", "gpu, cpu"),
        ("target=gptq target.tp=2", "option of target=tensorrt_llm"),
        ("target=awq quant=int8", "4-bit weights and nothing else"),
        ("target=openvino quant=int3_sym", "set target=gptq"),
        ("target=openvino quant=fp8", "no FP8"),
        ("target=gguf quant=int4_sym quant.kv_cache=int8", "remove quant.kv_cache"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(wide, words, expected):
    assert expected in refused(wide, *words.split(), "until=export")


def test_widths_are_checked(tmp_path):
    assert "32n outputs" in refused(make_model(tmp_path / "m", intermediate_size=80), "target=gptq")
