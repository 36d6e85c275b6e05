"""The recipes of 4-bit floats and of 8 bits without data, in each target that has them."""

import copy
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from qpipe.targets._transformers.verification import WITH_KV_CACHE
from tests.gguf_builds import types_of
from tests.models import edit_json, edit_tensors, make_model, read_tensors, write_tensors
from tests.packed_builds import assert_near, built, config_of, expected_of, family, loaded, logits, tensors_in, verified
from tests.running import RTN, failed_checks, plan_of, refused
from tests.test_packed_targets import in_outside_loader
from tests.test_quantized_sources import streamed
from tests.test_solver import kl
from tests.zoo import write_tiny

CT, AUTO = "compressed_tensors", "quant.method=auto"
PRESETS = {
    "nvfp4": "NVFP4",
    "nvfp4a16": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "fp8_dynamic": "FP8_DYNAMIC",
    "fp8_block": "FP8_BLOCK",
    "w8a8_dynamic": "W8A8",
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 384}
    return make_model(tmp_path_factory.mktemp("floats") / "wide", attention_bias=True, **sizes)


@pytest.mark.parametrize("recipe", PRESETS)
def test_compressed_tensors_runs_its_own_preset_and_the_build_is_a_source(wide, recipe):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    build = built(wide, CT, f"quant={recipe}", AUTO)
    assert (build.plan.needs == "nothing") == ("fp4" not in recipe)
    in_outside_loader(build)
    (own,) = QuantizationConfig.model_validate(config_of(build)["quantization_config"]).config_groups.values()
    preset, apart = preset_name_to_scheme(PRESETS[recipe], []), {"observer", "zp_dtype"}
    for ours, theirs in ((own.weights, preset.weights), (own.input_activations, preset.input_activations)):
        assert (ours and ours.model_dump(exclude=apart)) == (theirs and theirs.model_dump(exclude=apart))
    assert_near(streamed(build.folder), expected_of(build))
    fused = loaded(build.folder, inject_fused_attention=True, inject_fused_mlp=True, round_activations=False)
    assert_near(logits(fused), expected_of(build))
    rounds = not np.allclose(logits(loaded(build.folder)), logits(fused), atol=1e-4)
    assert rounds == (recipe not in ("nvfp4a16", "mxfp4"))


@pytest.mark.parametrize("method", ["rtn", "auto"])
def test_fused_layers_share_their_global_scales(tmp_path, method):
    model = make_model(tmp_path / "m")
    edit_tensors(model, lambda tensors: tensors["model.layers.0.self_attn.k_proj.weight"].mul_(9))
    stored = tensors_in(built(model, CT, "quant=nvfp4", f"quant.method={method}").folder)
    for key in ("weight_global_scale", "input_global_scale"):
        for names in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
            assert len({float(stored[f"model.layers.0.{name}_proj.{key}"]) for name in names}) == 1
    assert (
        stored["model.layers.0.self_attn.q_proj.weight_global_scale"]
        < stored["model.layers.1.self_attn.q_proj.weight_global_scale"]
    )


@pytest.mark.parametrize("recipe", ["nvfp4a16", "mxfp4"])
def test_the_solver_beats_rounding(wide, recipe):
    plain, solved = (kl(wide, f"target={CT}", f"quant={recipe}", own) for own in (RTN, AUTO))
    assert solved < 0.7 * plain


@pytest.mark.parametrize(
    ("case", "recipe"), [("mixtral", "nvfp4"), ("qwen3_moe", "mxfp4"), ("qwen3_moe", "fp8_block"), ("phi3", "nvfp4a16")]
)
def test_families(case, recipe, tmp_path):
    build = built(family(case, tmp_path), CT, f"quant={recipe}", AUTO, "verify.max_kl=9")
    verified(build)
    assert any("cannot load NVFP4 experts" in note for note in build.plan.notes) == (recipe == "nvfp4")


@pytest.mark.parametrize(("recipe", "wider"), [("nvfp4", "fp8 per row"), ("mxfp4", "int8 sym per row")])
def test_a_budget_mixes_with_8_bits(wide, recipe, wider):
    build = built(wide, CT, f"quant={recipe}", AUTO, "quant.bits_per_weight=7")
    assert {str(build.model.format(name)) for name in build.model.layers} == {recipe, wider}
    assert config_of(build)["quantization_config"]["format"] == "mixed-precision"
    in_outside_loader(build)


def test_layers_that_fill_no_tiles_get_a_scale_a_row(tmp_path):
    build = built(make_model(tmp_path / "m", hidden_size=192, intermediate_size=256), CT, "quant=fp8_block")
    assert {name.split(".")[-1] for name in build.model.layers if "128" in str(build.model.format(name))} == {
        "down_proj"
    }
    assert any("get a scale a row" in note for note in build.plan.notes)
    in_outside_loader(build)


@pytest.mark.parametrize("recipe", ["fp8_dynamic", "int4_sym"])
def test_kv_cache_scales_load_and_are_scored(wide, recipe):
    build = built(wide, CT, f"quant={recipe}", "quant.kv_cache=fp8")
    verdict, stored = in_outside_loader(build), tensors_in(build.folder)
    assert 0 < verdict["other_kl"][WITH_KV_CACHE] != verdict["kl"]
    stored["model.layers.1.self_attn.v_scale"] = stored["model.layers.1.self_attn.v_scale"] * 2
    save_file({name: own.clone() for name, own in stored.items()}, build.folder / "model.safetensors")
    assert "KV scales" in failed_checks(build.verify())


@pytest.mark.parametrize("method", ["rtn", "auto"])
def test_an_mxfp4_sources_experts_keep_their_bytes(tmp_path, method):
    stored = read_tensors(source := write_tiny("gpt_oss", tmp_path / "m"))
    for name in [name for name in stored if name.endswith(("gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        codes[:, ::3] &= 0xBB  # a new search would choose a smaller scale for these
        stored |= {f"{name}_blocks": codes, f"{name}_scales": torch.randint(119, 123, codes.shape[:-1]).byte()}
    write_tensors(source, stored, shards=False)
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    build = built(source, CT, "quant=mxfp4", f"quant.method={method}")
    found, experts = tensors_in(build.folder), "model.layers.1.mlp.experts"
    for own, theirs, rows in (
        ("gate", "gate_up", slice(0, None, 2)),
        ("up", "gate_up", slice(1, None, 2)),
        ("down", "down", ...),
    ):
        codes, scales = (stored[f"{experts}.{theirs}_proj_{key}"][2, rows] for key in ("blocks", "scales"))
        assert torch.equal(found[f"{experts}.2.{own}_proj.weight_packed"], codes.flatten(1))
        assert torch.equal(found[f"{experts}.2.{own}_proj.weight_scale"], scales)
    verified(build)


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("nvfp4", "NVFP4_DEFAULT_CFG"),
        ("nvfp4a16", "W4A16_NVFP4_CFG"),
        ("mxfp4", "MXFP4_MLP_WEIGHT_ONLY_CFG"),
        ("fp8_dynamic", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        ("fp8_block", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    ],
)
def test_tensorrt_llms_layout_is_modelopts(wide, recipe, name, tmp_path):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM

    ignored = ["quant.ignored=[self_attn]"] * (recipe == "mxfp4")
    build = built(wide, "tensorrt_llm", f"quant={recipe}", "target.device=b200", *ignored)
    model, theirs = AutoModelForCausalLM.from_pretrained(wide, use_kernels=False), tmp_path / "theirs"
    mtq.quantize(model, copy.deepcopy(getattr(mtq, name)), lambda own: own(torch.arange(5, 261).view(4, -1)))
    export_hf_checkpoint(model, export_dir=theirs)
    ours, other = (
        {key: (own.dtype, own.shape) for key, own in tensors_in(one).items()} for one in (build.folder, theirs)
    )
    assert ours == other
    stated, wanted = (
        json.loads((own / "hf_quant_config.json").read_text())["quantization"] for own in (build.folder, theirs)
    )
    assert (stated["quant_algo"].upper(), stated.get("group_size")) == (
        wanted["quant_algo"].upper(),
        wanted.get("group_size"),
    )
    first, second = (loaded(own).model.layers[0].mlp.up_proj(torch.eye(256)) for own in (build.folder, theirs))
    assert (first - second).norm() < 0.2 * second.norm()  # their files read as ours do
    verified(build)


@pytest.mark.parametrize(
    ("case", "words"),
    [("llama", "quant=nvfp4a16 quant.all_layers=true"), ("mixtral", "quant=nvfp4a16"), ("qwen3_moe", "quant=mxfp4")],
)
def test_openvino_runs_fp4_from_packed_constants(case, words, tmp_path):
    build = built(family(case, tmp_path), "openvino", *words.split(), "verify.max_kl=9")
    assert 'element_type="f4e2m1"' in (build.folder / "openvino_model.xml").read_text("utf-8")
    verified(build)


@pytest.mark.parametrize(("recipe", "kind"), [("mxfp4", "MXFP4"), ("nvfp4a16", "NVFP4")])
def test_llama_cpp_runs_fp4(wide, recipe, kind):
    build = built(wide, "gguf", f"quant={recipe}", AUTO)
    assert [types_of(build)[name] for name in ("blk.0.attn_q.weight", "output.weight")] == [kind, "Q8_0"]
    verified(build)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3", "qwen3_moe", "qwen2"])
def test_nvfp4_is_written_where_llama_cpp_applies_its_global_scales(kind, tmp_path):
    source = write_tiny(kind, tmp_path / "m", **({"norm_topk_prob": True} if kind == "qwen3_moe" else {}))
    if kind == "qwen2":
        assert "use quant=mxfp4" in refused(source, "target=gguf", "quant=nvfp4a16")
    else:
        verified(built(source, "gguf", "quant=nvfp4a16"))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("target=gptq quant=nvfp4a16", "integer weights and nothing else"),
        ("target=gptq quant=w8a8_dynamic", "integer weights and nothing else"),
        ("target=awq quant=mxfp4", "holds integers"),
        ("target=openvino quant=nvfp4", "use quant=nvfp4a16"),
        ("target=openvino quant=w8a8_dynamic", "use quant=int8"),
        ("target=openvino quant=mxfp4 target.device=npu", "use quant=int4_sym"),
        ("target=gguf quant=nvfp4a16 quant.all_layers=true", "use quant=mxfp4"),
        ("target=tensorrt_llm quant=nvfp4", "came with sm_100"),
        ("target=tensorrt_llm quant=fp8_block target.device=a100", "has no FP8"),
        ("target=tensorrt_llm quant=fp8_dynamic target.layout=classic", "remove target.layout"),
        ("target=tensorrt_llm quant=fp8_block target.tp=2", "multiples of 128"),
        (f"target={CT} quant=fp8_block quant.method=gptq", "use quant=fp8_dynamic"),
        (f"target={CT} quant=mxfp4 quant.dynamic=true", "quant.dynamic cannot apply"),
        (f"target={CT} quant=nvfp4 quant.group_size=32", "groups of 16"),
        (f"target={CT} quant=fp8_block quant.group_size=64", "quant.group_size cannot apply"),
        (f"target={CT} quant=fp8 quant.kv_cache=int8", "set quant.kv_cache=fp8"),
    ],
)
def test_what_a_target_cannot_take_is_refused(wide, words, expected):
    assert expected in refused(wide, *words.split(), "until=export")


def test_a_width_that_does_not_fit_is_refused_with_a_recipe_that_does(tmp_path):
    model = make_model(tmp_path / "m", intermediate_size=80)
    for recipe, other in (("mxfp4", "nvfp4a16"), ("fp8_block", "fp8_dynamic")):
        assert f"use quant={other}" in refused(model, f"target={CT}", f"quant={recipe}")
        assert plan_of(model, f"target={CT}", f"quant={other}").formats
