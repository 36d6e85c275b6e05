"""Types that no mapping describes: through the solver, the other recipes and targets, and `from_quantized`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.errors import Refusal
from qpipe.evaluate.reference import Streamed, dequantized_reference
from qpipe.evaluate.scores import divergence
from qpipe.model.spilling import Spill
from qpipe.solver import blocks, costs, lanes
from tests.families import seeded
from tests.logits import TOKENS
from tests.models import edit_json, edit_tensors, make_model, read_tensors, transformers_logits, write_tensors
from tests.packed_builds import assert_near, config_of, expected_of, loaded, logits, tensors_in, verified
from tests.running import CALIBRATED, RTN, SMALL, W8A8, Build, hashes, plan_of, qpipe, refused, report_of
from tests.test_adapters import adapted
from tests.test_solver import UNSEEN
from tests.zoo import reference_logits, write_tiny

CT = "target=compressed_tensors"
KINDS = {
    "deepseek_v3": "latent attention, shared experts",
    "qwen3_next": "linear attention",
    "nemotron_h": "Mamba layers, experts with no gate",
    "gpt_oss": "attention sinks, interleaved experts with biases",
    "gemma3n_text": "per-layer embeddings, shared keys",
    "deepseek_v4": "several residual streams, clamps",
    "llama4_text": "every expert for every token",
    "olmo2": "norms after the branches",
    "lfm2": "convolutions",
    "qwen3_vl": "a vision tower",
    "zamba": "layers that blocks share",
    "xlm": "a cache of its own",
}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """Shared: do not change them."""
    folder = tmp_path_factory.mktemp("zoo")
    return lambda kind: folder / kind if (folder / kind).exists() else write_tiny(kind, folder / kind)


def built(source, *words, **options):
    text = () if RTN in words else CALIBRATED
    return Build(source, CT, *text, "verify.max_kl=9", *words, **options)


def error_of(build, source):
    tokens = np.array(load_tokenizer(source)(UNSEEN).input_ids)
    return divergence(
        reference_logits(source, tokens), dequantized_reference(build.model, tokens[None], False).logits(0)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_solver_beats_plain_rounding_and_passes(zoo, kind):
    solved, plain = built(zoo(kind), "calib.samples=24"), built(zoo(kind), RTN, until="quantize")
    assert solved.plan.info.spec is None and error_of(solved, zoo(kind)) < error_of(plain, zoo(kind))
    assert not any("unprobed" in layer["met"] for layer in solved.model.layers.values())
    verified(solved)


@pytest.mark.parametrize(
    ("kind", "words", "outside"),
    [
        ("olmo2", "target=gptq", True),
        ("qwen3_5_text", "target=gptq quant=int4_asym", True),
        ("qwen3_vl", "target=gptq", True),
        ("idefics3", "target=gptq", True),
        ("deepseek_v3", "target=gptq", False),
        ("zamba2", "target=gptq", False),
        ("xlnet", "target=awq", False),
        ("gpt_oss", "target=awq quant=int4_asym", False),
        ("lfm2", "target=awq quant=int4_asym", True),
        ("gemma3", "target=awq quant=int4_asym", True),
        ("glm4_moe", "quant=fp8", True),
        ("falcon_h1", " ".join(W8A8), True),
        ("llama4_text", "quant=int4_asym", True),
        ("qwen3_next", "quant.bits_per_weight=10", True),
        ("mamba2", "quant=int4_sym", True),
        ("deepseek_v3", "quant.ignored=[experts]", False),
    ],
)
def test_other_recipes_and_targets(zoo, kind, words, outside):
    verdict = verified(built(zoo(kind), *words.split()))
    assert ("outside loader" in [check["name"] for check in verdict["fidelity"]["checks"]]) == outside


def test_outputs_that_gptqmodels_cpu_kernel_cannot_take_are_known_in_the_plan(tmp_path):
    build = built(make_model(tmp_path / "m", hidden_size=96, num_key_value_heads=1), RTN, "target=awq")
    assert "no multiple of 16" in " ".join(build.plan.notes) and "qpipe's" in verified(build)["runtime"]


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "qwen3_next", "phi3"])
def test_from_quantized_fuses_and_changes_type(zoo, kind, recwarn):
    build = built(zoo(kind), RTN)
    model = loaded(build.folder, dtype=torch.bfloat16, inject_fused_attention=True, inject_fused_mlp=True)
    assert np.isfinite(logits(model)).all()
    assert_near(logits(loaded(build.folder, inject_fused_attention=True, inject_fused_mlp=True)), expected_of(build))


def test_routers_and_recurrent_state_stay_float_and_the_plan_says_so(zoo):
    plan = plan_of(zoo("qwen3_next"), CT)
    assert not any(name.endswith(("mlp.gate", "shared_expert_gate", "conv1d")) for name in plan.formats)
    assert any(name.endswith("experts.3.up_proj") for name in plan.formats)
    assert any("stay float" in note and "linear_attn.conv1d.weight" in note for note in plan.notes)


def test_ignored_matches_stored_names_and_what_is_float_anyway(zoo):
    formats = plan_of(
        zoo("gpt_oss"), CT, "quant.ignored=[layers.0.mlp.experts.gate_up_proj,layers.0.*.down_proj]"
    ).formats
    assert not any("layers.0.mlp" in name for name in formats) and any("layers.1.mlp" in name for name in formats)
    assert plan_of(zoo("qwen3_vl"), CT, "quant.ignored=[visual]").formats == plan_of(zoo("qwen3_vl"), CT).formats
    assert "runtimes fuse with it" in refused(zoo("gpt_oss"), CT, "quant.ignored=[experts.1]")


@pytest.mark.parametrize("kind", ["deepseek_v3", "gemma3n_text"])
def test_threads_spilling_and_an_interruption_change_no_byte(zoo, kind, monkeypatch):
    expected = hashes(built(zoo(kind), "threads=1", until="quantize").root / "quantize")
    build, solve = built(zoo(kind), "threads=3", until="calibrate"), blocks.BlockSolver.solve_group
    last, started = len(build.plan.info.blocks) - 1, []

    def watched(self, linears, waiting):
        started.append(linears[0].block)
        if started.count(last) == 1 and len(started) > 1:
            raise KeyboardInterrupt
        return solve(self, linears, waiting)

    monkeypatch.setattr(costs, "ACTIVATION_BYTES", 1000)
    monkeypatch.setattr(blocks.BlockSolver, "solve_group", watched)
    with pytest.raises(KeyboardInterrupt):
        build.run("quantize")
    before = len(started)
    build.run("quantize")
    assert set(started[before:]) <= {last, None} and hashes(build.root / "quantize") == expected


@pytest.mark.parametrize("kind", ["qwen3_vl", "llava"])
def test_a_vision_model_is_kept_whole_or_cut_on_request(zoo, kind):
    whole, source = built(zoo(kind), RTN), read_tensors(zoo(kind))
    kept = tensors_in(whole.folder)
    vision = [name for name in source if "visual" in name or "vision" in name]
    assert vision and all(torch.equal(kept[name], source[name]) for name in vision)
    assert config_of(whole)["model_type"] == kind


def test_text_only_gives_the_language_models_own_class(zoo):
    cut = built(zoo("qwen3_5"), RTN, "model.text_only=true")
    assert config_of(cut)["architectures"] == ["Qwen3_5ForCausalLM"] and "transformers" in verified(cut)["runtime"]
    assert not any("visual" in name for name in tensors_in(cut.folder))
    assert_near(expected_of(cut), expected_of(built(zoo("qwen3_5"), RTN)))


def test_a_processor_goes_with_the_vision_part(tmp_path):
    source = write_tiny("qwen3_vl", tmp_path / "m")
    (source / "preprocessor_config.json").write_text('{"patch_size": 4}')
    assert (built(source, RTN).folder / "preprocessor_config.json").read_text() == '{"patch_size": 4}'


@pytest.mark.parametrize(("kind", "prefix"), [("deepseek_v3", "model.layers.{}."), ("qwen3_next", "mtp.")])
@pytest.mark.parametrize("target", ["compressed_tensors", "gptq"])
def test_multi_token_prediction_layers_are_carried(kind, prefix, target, tmp_path):
    source = write_tiny(kind, tmp_path / "m")
    name = prefix.format(json.loads((source / "config.json").read_text())["num_hidden_layers"]) + "eh_proj.weight"
    edit_json(source / "config.json", num_nextn_predict_layers=1)
    edit_tensors(source, lambda tensors: tensors.update({name: torch.randn(64, 128)}))
    build = built(source, RTN, f"target={target}")
    assert torch.equal(tensors_in(build.folder)[name], read_tensors(source)[name])
    assert any("multi-token-prediction" in note for note in build.plan.notes)
    assert name.removesuffix(".eh_proj.weight").replace(".", "\\\\.") in json.dumps(config_of(build))
    verified(build)


def test_a_target_with_no_place_for_them_drops_them(model):
    edit_tensors(model, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 128)}))
    assert any("dropped" in note and "mtp.fc.weight" in note for note in plan_of(model).notes)
    assert "mtp.fc.weight" in tensors_in(built(model, RTN).folder)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("settings", [{}, {"target_modules": ["embed_tokens", "q_proj"]}], ids=["plain", "embedding"])
def test_an_adapter_on_a_type_without_a_mapping(settings, tmp_path):
    model, folder = adapted(tmp_path, "cohere", **settings)
    build = built(folder, RTN)
    assert_near(Streamed(build.model.source).run(TOKENS[None], "").logits(0), logits(model))
    verified(build)


@pytest.mark.parametrize("target", ["openvino", "gguf", "tensorrt_llm"])
def test_a_target_that_needs_a_mapping_names_those_that_do_not(zoo, target):
    message = refused(zoo("deepseek_v4"), f"target={target}")
    assert f"error: target={target}: " in message and "nearest" not in message
    assert "fix: set a target that takes this model as it is: awq, compressed_tensors or gptq." in message


def test_what_a_mapping_does_not_compute_goes_to_the_class(tmp_path):
    model = make_model(tmp_path / "m", hidden_act="mish")
    message = refused(model, "target=tensorrt_llm")
    assert "no activation 'mish'" in message and "compressed_tensors" in message and plan_of(model).info.spec is None
    build = built(model, RTN)
    assert_near(Streamed(build.model.source).run(TOKENS[None], "").logits(0), transformers_logits(model, TOKENS))
    verified(build)


def test_a_mapped_type_that_one_target_lacks_names_the_others(zoo):
    assert "as it is: awq, compressed_tensors, gptq, mlx, openvino or vllm" in refused(zoo("gptj"), "target=gguf")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"), "has no model.layers.1.mlp.up_proj.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), "do not fit config.json"),
        (lambda tensors: tensors.update({"model.layers.0.mlp.gain": torch.ones(3)}), "no place for model.layers.0.mlp"),
    ],
)
def test_tensors_that_do_not_fit_the_class(change, cause, tmp_path):
    edit_tensors(source := write_tiny("olmo2", tmp_path / "m"), change)
    assert cause in refused(source, CT)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 10**9}, "the limit is 1024"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "vit"}, "no text generator"),
    ],
)
def test_configs_that_the_class_cannot_take(changes, cause, tmp_path):
    edit_json(write_tiny("olmo2", tmp_path / "m") / "config.json", **changes)
    assert cause in refused(tmp_path / "m", CT)


OWN_CODE = '''
import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class Config(PreTrainedConfig):
    model_type = "drift"


class Block(nn.Module):
    """Mixes each token with the mean of those before it."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.leave = nn.RMSNorm(width), nn.Linear(2 * width, width)
        self.now, self.past = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)

    def forward(self, hidden):
        normed, counts = self.norm(hidden), torch.arange(1, hidden.shape[1] + 1)[:, None]
        return hidden + self.leave(self.now(normed) * (self.past(normed).cumsum(1) / counts).tanh())


class Model(PreTrainedModel, GenerationMixin):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens, self.lm_head = nn.Embedding(272, 128), nn.Linear(128, 272, bias=False)
        self.stack = nn.ModuleList(Block(128) for _ in range(config.num_hidden_layers))
        self.post_init()

    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        return {"input_ids": input_ids}

    def forward(self, input_ids, attention_mask=None, **_):
        hidden = self.embed_tokens(input_ids)
        for block in self.stack:
            hidden = block(hidden)
        return CausalLMOutput(logits=self.lm_head(torch.rms_norm(hidden, [128])))
'''


def test_a_checkpoints_own_class_streams_when_it_is_trusted(model, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "drift.Config", "AutoModelForCausalLM": "drift.Model"}
    (model / "config.json").write_text(json.dumps({"model_type": "drift", "num_hidden_layers": 3, "auto_map": classes}))
    (model / "drift.py").write_text(OWN_CODE)
    config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=True)
    own = seeded(transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True))
    write_tensors(model, own.state_dict(), shards=False)

    assert "add model.trust_remote_code=true" in refused(model, CT)
    build = built(model, "model.trust_remote_code=true")
    assert_near(Streamed(build.model.source).run(TOKENS[None], "").logits(0), logits(own))
    assert any(layer["balanced"] for layer in build.model.layers.values())
    assert verified(build)["reference"]["code"] == "the checkpoint's own code"
    loaded(build.folder, trust_remote_code=True).save_pretrained("saved")
    for folder in (build.folder, "saved"):
        assert_near(logits(loaded(folder, trust_remote_code=True)), expected_of(build))
    with pytest.raises(Refusal, match="trust_remote_code=True"):
        loaded(build.folder)


def test_the_command_builds_compares_and_reproduces(zoo):
    source = zoo("olmo2")
    shown = qpipe(f"model={source}", CT, *SMALL, *CALIBRATED, "output=out").stdout
    report = report_of("out")
    assert "passed in transformers" in shown and report["source"]["family"] == "olmo2"
    assert report["verify"]["reference"] == {"code": "transformers' olmo2", "checked": True, "quantized": None}
    qpipe("reproduce", "out")
    Path("out/model").rename("bare")
    assert f"{report['verify']['kl']:.4g}" in qpipe("compare", "bare", f"model={source}", *SMALL).stdout


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_next", "gpt_oss", "nemotron_h"])
def test_a_gpu_solves_and_runs_them_and_spills_without_a_change(zoo, kind, monkeypatch):
    on_gpu, on_cpu = (built(zoo(kind), f"quant.solver.device={own}") for own in ("cuda", "cpu"))
    assert error_of(on_gpu, zoo(kind)) < 1.5 * error_of(on_cpu, zoo(kind)) and verified(on_gpu)["device"] == "gpu"
    monkeypatch.setattr(lanes, "Spill", lambda model, work, _, at_once: Spill(model, work, 0, at_once))
    assert hashes(built(zoo(kind), "quant.solver.device=cuda").folder) == hashes(on_gpu.folder)


def test_a_vision_part_is_named_and_is_no_part_of_the_bits_a_weight(zoo):
    shown = qpipe(f"model={zoo('qwen3_vl')}", CT, RTN, "until=export", "output=out").stdout
    card = Path("out/README.md").read_text("utf-8")
    assert f"{report_of('out')['bits_per_weight']:.2f} bits each" in shown
    assert "is carried in float" in shown and "is carried in float" in card and "image-text-to-text" in card
