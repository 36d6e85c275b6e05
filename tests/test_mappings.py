"""Unknown model types, users' own mappings, and vision-language checkpoints."""

import json
import re
from pathlib import Path

import pytest
import torch

from qpipe.errors import Refusal
from qpipe.model.mapped.formulas import evaluate
from tests.families import COMMON, GROUPED, logits_of, new_model, saved, seeded
from tests.logits import TOKENS, assert_reads_as
from tests.models import edit_json, edit_tensors
from tests.running import ROOT, Build, failed_checks, plan_of, refused


def own_mapping(name, text):
    Path("conf/arch").mkdir(parents=True, exist_ok=True)
    Path(f"conf/arch/{name}.yaml").write_text(text)
    return ["conf"]


@pytest.mark.parametrize("case", ["llama", "mistral", "qwen2", "phi3", "gpt2", "gpt_bigcode", "falcon", "mixtral"])
def test_an_unknown_type_is_matched_by_its_tensors(case, tmp_path):
    model = new_model(case)
    folder = saved(model, tmp_path / "m")
    edit_json(folder / "config.json", model_type="acme", architectures=["AcmeForCausalLM"])
    assert f"add arch={case};" in refused(folder)
    assert_reads_as(folder, logits_of(model, TOKENS), f"arch={case}")


def test_tensors_that_fit_no_mapping_are_listed(model):
    edit_json(model / "config.json", model_type="acme")
    edit_tensors(model, lambda tensors: tensors.update({"model.embed_positions.weight": torch.ones(8, 64)}))
    assert "nearest is llama, where 1 tensors do not fit: model.embed_positions.weight has no place" in refused(model)
    assert "no place for model.embed_positions.weight" in refused(model, "arch=llama")


def test_llamas_names_with_other_maths_are_refused(tmp_path):
    granite = saved(new_model("granite", residual_multiplier=0.3), tmp_path / "granite")
    assert all("family of its own" in refused(granite, word) for word in ("target=tensorrt_llm", "arch=llama"))
    folders = own_mapping("mine", "defaults: [llama, _self_]\nmodel_types: [granite, helium]\n")
    assert "residual_multiplier=0.3" in refused(granite, folders=folders)
    helium = saved(new_model("helium", head_dim=16), tmp_path / "helium")  # no key shows that it turns pairs
    with pytest.raises(Refusal, match="the mapping mine is off transformers' helium"):
        Build(helium, until="load", folders=folders)
    folders = own_mapping("mine", "defaults: [llama, _self_]\nmodel_types: [helium]\nspec: {rotary_pairs: true}\n")
    assert Build(helium, "quant=int8", folders=folders).verify()["passed"]


def test_verify_catches_a_shipped_mapping_that_is_wrong(tiny):
    build = Build(tiny, "quant=none", until="load")
    manifest = json.loads((build.root / "load" / "manifest.json").read_text())
    manifest["info"]["spec"]["activation"] = "gelu"
    edit_json(build.root / "load" / "manifest.json", **manifest)
    for stage in ("calibrate", "quantize", "export"):
        build.run(stage)
    assert {"mapping", "logits"} <= set(failed_checks(build.verify()))


WRONG = {  # a type, and a mapping of it that fits its tensors
    "a factor left out": ("granite", "transformers_type: null"),
    "another class named": ("granite", "transformers_type: llama"),
    "activation": ("llama", "spec: {activation: gelu}"),
    "offset of the norms": ("llama", "spec: {norm_adds_one: true}"),
    "epsilon": ("llama", "spec: {norm_eps: 0.01}"),
    "attention's scale": ("llama", "spec: {attention_scale: 0.2}"),
    "rotary pairs": ("llama", "spec: {rotary_pairs: true}"),
    "rotary base": ("llama", "spec: {rope: null, rope_theta: 11000.0}"),
    "a short window": ("llama", "spec: {sliding_window: 8, sliding: true}"),
    "a window past the scoring text": ("llama", "spec: {sliding_window: 200, sliding: true}"),
    "a normed head": ("llama", "spec: {normed_head: true}"),
    "a tied head": ("llama", "spec: {tied: true}"),
    "a block left out": ("llama", "spec: {num_layers: 1}"),
    "gate for up": ("llama", "names: {modules: {gate: mlp.up_proj, up: mlp.gate_proj}}"),
    "key for value": ("llama", "names: {modules: {key: self_attn.v_proj, value: self_attn.k_proj}}"),
    "renamed tensors": ("llama", "names: {renames: {k_proj: x_proj, v_proj: k_proj, x_proj: v_proj}}"),
    "biases dropped": ("qwen2", "names: {buffers: ['*.bias']}"),
    "transposed": ("llama square", "spec: {transposed: true}"),
}


@pytest.mark.parametrize("fault", WRONG)
@pytest.mark.parametrize("target", ["openvino", "compressed_tensors"])
def test_a_planted_wrong_mapping_never_passes(fault, target, tmp_path):
    case, text = WRONG[fault]
    changes = {"granite": {"logits_scaling": 0.5}, "llama square": {"intermediate_size": 64, "num_key_value_heads": 4}}
    folder = saved(new_model(case, **changes.get(case, {})), tmp_path / "m")
    folders = own_mapping(
        "mine", f"defaults: [llama, _self_]\nmodel_types: [{case.split()[0]}]\ninert: ['*']\n{text}\n"
    )
    words = (f"target={target}", "quant=int8")
    with pytest.raises(Refusal, match=r"the mapping mine (is off|leaves out)|lm_head.weight differs|none computes"):
        Build(folder, *words, until="load", folders=folders)


def test_a_type_with_no_class_is_said_to_be_unchecked(model):
    edit_json(model / "config.json", model_type="acme")
    verdict = Build(model, "arch=llama", "quant=int8").verify()
    assert verdict["reference"]["checked"] is False and "unchecked" in verdict["notes"][-1]


def test_a_reference_that_is_not_finite_fails(model):
    edit_tensors(model, lambda tensors: tensors["model.norm.weight"].fill_(3e38))
    assert not Build(model, "quant=none").verify()["passed"]


def test_arch_cannot_overrule_a_types_own_mapping(tiny):
    assert "remove arch=" in refused(tiny, "arch=qwen2")
    assert "add arch= with its name" in refused(tiny, "arch.spec.parallel=true")


def test_a_key_that_transformers_ignores_too_is_noted(model):
    edit_json(model / "config.json", scale_depth=1.4)
    assert "scale_depth=1.4" in " ".join(plan_of(model).notes)
    edit_json(model / "config.json", auto_map={"AutoModelForCausalLM": "remote.Model"})
    assert "model.ignored_keys=[scale_depth]" in refused(model)


def test_the_mapping_in_the_docs_works(tmp_path):
    (text,) = re.findall(r"```yaml\n(# my-conf/arch/gemma.yaml.*?)```", (ROOT / "docs/new-family.md").read_text(), re.S)
    model = new_model("gemma", head_dim=32)
    assert_reads_as(saved(model, tmp_path / "m"), logits_of(model, TOKENS), folders=own_mapping("gemma", text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("spec: {paralel: true}", "did you mean parallel?"),
        ("spec: {norm: batch}", "which is not rms or layer"),
        ("spec: {head_dim: =hiden_size // 4}", "did you mean hidden_size?"),
        ("spec: {head_dim: hidden_size}", "a formula starts with ="),
        ("spec: {head_dim: '=4 +'}", "not a valid formula"),
        ("spec: {head_dim: '=hidden_act.upper()'}", "not a valid formula"),
        ("spec: {head_dim: =hidden_act * 99}", "does not suit the formula"),
        ("spec: {positions: learned}", "no module for positions"),
        ("names: {modules: {qkv: self_attn.qkv}}", "both qkv and separate projections"),
        ("names: {modules: {querry: q}}", "did you mean query?"),
    ],
)
def test_faults_in_a_mapping(tiny, text, cause):
    folders = own_mapping("mine", f"defaults: [llama, _self_]\n{text}\n")
    assert cause in refused(tiny, folders=folders)


@pytest.mark.parametrize(
    "formula", ["a or b", "z and a", "not z", "a ** -0.5", "int(b / a)", "b // a % 2 - 1", "a if a in (1, 4) else b"]
)
def test_formulas_mean_what_they_do_in_python(formula):
    keys = {"a": 4, "b": 14, "z": 0}
    assert evaluate(f"={formula}", keys) == eval(formula, dict(keys))


@pytest.mark.parametrize(("text_type", "original_names"), [("llama", True), ("qwen2", False)])
def test_llava_gives_its_language_model_on_consent(text_type, original_names, tmp_path):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlavaConfig(
        text_config={"model_type": text_type, **COMMON, **GROUPED},
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **vision},
        image_token_index=270,
    )
    model = seeded(LlavaForConditionalGeneration(config))
    folder = saved(model, tmp_path / "m", save_original_format=original_names)
    assert "would be text-only" in refused(folder, "target=tensorrt_llm") and "model.text_only=true" in refused(folder)
    build = assert_reads_as(folder, logits_of(model, TOKENS), "model.text_only=true")
    assert "the build is text-only" in " ".join(build.plan.notes) and not build.plan.tensors.dropped
    assert json.loads((build.folder / "config.json").read_text())["model_type"] == text_type
    assert not failed_checks(build.verify())


def test_phi3_vision(tmp_path):
    model = new_model("phi3 longrope, partial")
    folder = saved(model, tmp_path / "m")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    older = {"type": "su", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    own = {"embd_layer": {"embedding_cls": "image"}, "auto_map": {"AutoModelForCausalLM": "remote.Model"}}
    edit_json(folder / "config.json", model_type="phi3_v", rope_parameters=None, rope_scaling=older, **own)
    edit_tensors(folder, lambda tensors: tensors.update({"model.vision_embed_tokens.glb_GN": torch.ones(1, 1, 8)}))
    assert "model.vision_embed_tokens.glb_GN" in refused(folder, "target=tensorrt_llm")
    assert not failed_checks(assert_reads_as(folder, logits_of(model, TOKENS), "model.text_only=true").verify())
