"""FP8 and 4-bit checkpoints for TensorRT-LLM, against what NVIDIA's ModelOpt exports."""

import copy
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from qpipe.checkpoint.minifloats import E4M3
from qpipe.checkpoint.tensors import map_file
from qpipe.formats import Fp8Format
from qpipe.formats.fp8.rounding import to_fp8
from qpipe.support.gpu import Gpu
from qpipe.targets.tensorrt_llm import engine
from qpipe.targets.tensorrt_llm.scales import widened
from qpipe.targets.tensorrt_llm.verification import AT_SCALE_ONE
from tests.families import new_model, saved
from tests.models import edit_tensors, make_model
from tests.packed_builds import WIDE, built, config_of, family, loaded, tensors_in, verified
from tests.running import CALIBRATED, SMALL, failed_checks, hashes, plan_of, qpipe, refused, report_of

FP8, AWQ, CLASSIC = (
    ("quant=fp8", "quant.kv_cache=fp8"),
    ("quant=int4_sym", "quant.group_size=64"),
    "target.layout=classic",
)


def trt(model, *words):
    return built(model, "tensorrt_llm", *words)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("trt") / "wide", attention_bias=True, vocab_size=273, **WIDE)


def by_modelopt(source, build, folder, tp=1):
    """The same recipe and layout, calibrated on the same tokens."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.trtllm import export_tensorrt_llm_checkpoint
    from transformers import AutoModelForCausalLM

    model, settings = AutoModelForCausalLM.from_pretrained(source, use_kernels=False), build.plan.settings
    recipe = copy.deepcopy(
        mtq.FP8_DEFAULT_CFG
        if settings.quant.fp8
        else mtq.INT4_AWQ_CFG | {"algorithm": {"method": "awq_lite", "alpha_step": 1}}
    )
    recipe["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"] if settings.quant.kv_cache else []
    calibrated = build.root / "calibrate/tokens.safetensors"
    tokens = torch.tensor(map_file(calibrated)["tokens"]) if calibrated.exists() else torch.arange(5, 69)[None]
    mtq.quantize(model, recipe, lambda own: own(tokens))
    if settings.target.layout == "classic":
        kind = {"starcoder2": "gpt", "gpt2": "gpt", "qwen2": "qwen"}.get(
            model.config.model_type, model.config.model_type
        )
        export_tensorrt_llm_checkpoint(model, kind, torch.bfloat16, folder, inference_tensor_parallel=tp)
    else:
        export_hf_checkpoint(model, export_dir=folder)
    return folder


def source_of(case, folder):
    changes = {"hidden_size": 128, "vocab_size": 320}
    changes |= {"scale_attn_by_inverse_layer_idx": False} if case == "gpt2" else {"intermediate_size": 256}
    changes |= {"layer_types": ["full_attention"] * 2} if case == "qwen2" else {}
    return saved(new_model(case, **changes).bfloat16(), folder / "source")


def assert_same_tensors(ours, theirs, compare_values=True):
    assert {name: (own.dtype, own.shape) for name, own in ours.items()} == {
        name: (own.dtype, own.shape) for name, own in theirs.items()
    }
    for name in ours if compare_values else ():
        layer, _, key = name.rpartition(".")
        scale = next((own for own in (f"{layer}.weight_scale", f"{layer}.weights_scaling_factor") if own in ours), None)
        if key == "weight" and scale:
            first, second = (own[name].float() * own[scale] for own in (ours, theirs))
            assert (first - second).norm() < 0.06 * second.norm(), name
        elif key in ("weight", "bias"):
            assert torch.equal(ours[name], theirs[name]), name
        elif key in ("input_scale", "activation_scaling_factor"):
            assert float(ours[name]) == pytest.approx(float(theirs[name]), rel=0.25), name


@pytest.mark.parametrize("case", ["llama", "starcoder2"])
@pytest.mark.parametrize("recipe", [FP8, ("quant=int4_sym",)], ids=["fp8", "int4"])
def test_the_unified_layout_is_modelopts(case, recipe, tmp_path):
    build = trt(source := source_of(case, tmp_path), *recipe)
    theirs = by_modelopt(source, build, tmp_path / "theirs")
    assert_same_tensors(tensors_in(build.folder), tensors_in(theirs), recipe == FP8)
    for name, key in (("hf_quant_config.json", "quantization"), ("config.json", "quantization_config")):
        own, other = config_of(build, name)[key], json.loads((theirs / name).read_text())[key]
        assert own | {"producer": None} == other | {"producer": None}
    first, second = (
        loaded(folder).model.layers[0].self_attn.o_proj(torch.eye(128)) for folder in (build.folder, theirs)
    )
    assert (first - second).norm() < 0.25 * second.norm()  # their files read as ours do: the packing is the same
    verified(build)


@pytest.mark.parametrize(
    ("case", "recipe", "tp"),
    [
        *((case, FP8, 1) for case in ("llama", "starcoder2", "gpt2", "qwen2")),
        ("llama", FP8, 2),
        ("starcoder2", FP8, 2),
        ("llama", ("quant=int4_sym",), 1),
    ],
)
def test_the_classic_layout_is_modelopts(case, recipe, tp, tmp_path):
    build = trt(source := source_of(case, tmp_path), *recipe, CLASSIC, f"target.tp={tp}")
    theirs = by_modelopt(source, build, tmp_path / "theirs", tp)
    for rank in range(tp):
        ours, other = (tensors_in(folder, f"rank{rank}.safetensors") for folder in (build.folder, theirs))
        name = "transformer.vocab_embedding.weight"  # they split it, and we keep it whole
        assert torch.equal(ours.pop(name).chunk(tp)[rank], other.pop(name))
        assert_same_tensors(ours, other, recipe == FP8)
    if recipe != FP8:
        layer, keys = (
            "transformer.layers.0.attention.dense",
            ("weight", "weights_scaling_factor", "prequant_scaling_factor"),
        )
        first, second = (widened(*(own[f"{layer}.{key}"] for key in keys)) for own in (ours, other))
        assert (first - second).norm() < 0.25 * second.norm()
    own, other = config_of(build), json.loads((theirs / "config.json").read_text())
    differing = {key for key in own.keys() & other.keys() if own[key] != other[key]}
    # ModelOpt gives GPT-2 rotary positions, and Starcoder2 transformers' name for the activation.
    wrong_there = {"gpt2": {"position_embedding_type"}, "starcoder2": {"hidden_act"}}.get(case, set())
    assert differing == {"producer", "logits_dtype", "use_parallel_embedding", *wrong_there}
    verified(build)


@pytest.mark.parametrize("recipe", [FP8, (*AWQ, "quant.kv_cache=int8", "quant.method=awq")], ids=["fp8", "int4"])
def test_ranks_rejoin_to_the_single_ranks_tensors(wide, recipe):
    whole, split = trt(wide, *recipe, CLASSIC), trt(wide, *recipe, CLASSIC, "target.tp=2", "target.pp=2")
    ranks = [tensors_in(split.folder, f"rank{rank}.safetensors") for rank in range(4)]
    used, single = set(), tensors_in(whole.folder)
    for name, expected in single.items():
        stage = int("layers.1." in name or "ln_f" in name or "lm_head" in name)
        parts = [ranks[2 * stage + place][own := name.replace("layers.1.", "layers.0.")].float() for place in range(2)]
        used |= {(stage, own)}
        splits_inputs = "dense" in name or "proj" in name
        if expected.numel() == 1 or "norm" in name or "ln_f" in name or "embedding" in name:
            joined = [*parts]
        elif "prequant" in name:
            joined = [torch.cat(parts)] if splits_inputs else parts
        elif splits_inputs:
            joined = parts if name.endswith("bias") else [torch.cat(parts, 1)]
        elif "qkv" in name:
            runs = zip(*(own.split([len(own) // 2, len(own) // 4, len(own) // 4]) for own in parts), strict=True)
            joined = [torch.cat([piece for run in runs for piece in run])]
        else:
            joined = [torch.cat(parts)[: len(expected)]]
        assert all(torch.equal(own, expected.float()) for own in joined), name
    assert used == {(rank // 2, name) for rank in range(4) for name in ranks[rank]}
    assert len(ranks[3]["lm_head.weight"]) == 137 and not ranks[3]["lm_head.weight"][-1].any()
    assert verified(split)["kl"] == verified(whole)["kl"]


def test_a_fused_gate_becomes_the_second_half_of_each_ranks_swiglu(tmp_path):
    build = trt(source := source_of("phi3", tmp_path), "quant=fp8", CLASSIC, "target.tp=2", "quant.ignored=[mlp]")
    gate, up = tensors_in(source)["model.layers.1.mlp.gate_up_proj.weight"].chunk(2)
    stored = tensors_in(build.folder, "rank1.*")["transformer.layers.1.mlp.fc.weight"]
    assert torch.equal(stored, torch.cat([up[128:], gate[128:]])) and config_of(build)["hidden_act"] == "swiglu"
    assert "transformer.layers.1.mlp.fc" in config_of(build)["quantization"]["exclude_modules"]


def test_more_ranks_than_kv_heads_repeat_them(wide):
    build = trt(wide, *FP8, CLASSIC, "target.tp=4")
    keys = [
        tensors_in(build.folder, f"rank{rank}.*")["transformer.layers.0.attention.qkv.bias"][32:64] for rank in range(4)
    ]
    assert [torch.equal(keys[0], own) for own in keys] == [True, True, False, False]
    verified(build)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        *((case, "unified") for case in ("qwen2", "phi3", "gpt2", "gemma3_text", "qwen3_moe")),
        ("phi3 longrope, partial", "classic"),
        ("mistral", "classic"),
    ],
)
def test_families(case, layout, tmp_path):
    verified(trt(family(case, tmp_path), *FP8, f"target.layout={layout}"))


@pytest.mark.parametrize("method", ["rtn", "auto"])
def test_fused_layers_share_a_scale_fixed_before_rounding(tmp_path, method):
    model = make_model(tmp_path / "m")
    edit_tensors(model, lambda tensors: tensors["model.layers.0.self_attn.q_proj.weight"].mul_(100))
    build, again = (trt(model, "quant=fp8", f"quant.method={method}", f"threads={threads}") for threads in (1, 3))
    stored, source = tensors_in(build.folder), tensors_in(model)
    for owner, names in (("self_attn", ("q", "k", "v")), ("mlp", ("gate", "up"))):
        layers = [f"model.layers.0.{owner}.{name}_proj" for name in names]
        peak = max(float(source[f"{name}.weight"].abs().max()) for name in layers)
        assert (
            len({(float(stored[f"{name}.weight_scale"]), float(stored[f"{name}.input_scale"])) for name in layers}) == 1
        )
        for name in layers:
            scale, weight = stored[f"{name}.weight_scale"], source[f"{name}.weight"].float()
            assert float(scale) == pytest.approx(peak / 448)
            assert method == "auto" or torch.equal(stored[f"{name}.weight"].float(), to_fp8(weight / scale).float())
    assert hashes(build.folder) == hashes(again.folder)


@given(st.lists(st.floats(-1000, 1000, width=32), min_size=1, max_size=20), st.integers(-12, 0))
def test_the_solvers_loop_and_the_table_are_torchs_e4m3(values, power):
    weights, ones = torch.tensor([values]) * 2.0**power, torch.ones(len(values))
    levels = Fp8Format().round(weights, torch.zeros(len(values), len(values)), ones, torch.ones(1, 1))[0]
    assert torch.equal(levels, to_fp8(weights).float())
    assert np.array_equal(E4M3[to_fp8(weights).view(torch.uint8).numpy()], levels)


def test_large_values_get_a_measured_scale_and_fail_at_the_runtimes_own(tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"].mul_(4096)
        tensors["model.layers.0.self_attn.o_proj.weight"].div_(4096)

    edit_tensors(model := make_model(tmp_path / "m", **WIDE), enlarge)
    words = ("quant.group_size=64", "quant.kv_cache=fp8", "verify.max_kl=0.4")
    build = trt(model, *words)
    assert float(tensors_in(build.folder)["model.layers.0.self_attn.v_proj.v_scale"]) > 10
    verdict = build.verify()
    assert (
        verdict["kl"] < 0.4 < verdict["other_kl"][AT_SCALE_ONE] and not verdict["passed"] and not failed_checks(verdict)
    )
    assert list(verified(trt(model, *words, CLASSIC))["other_kl"]) == ["with the FP8 KV cache, emulated"]


@pytest.mark.parametrize(
    ("name", "caught"),
    [("mlp.fc.weight", "tensors"), ("attention.kv_cache_scaling_factor", "files"), ("input_layernorm.weight", "files")],
)
def test_a_wrong_rank_fails_verification(wide, name, caught):
    build = trt(wide, *FP8, CLASSIC, "target.tp=2")
    stored = {key: own.clone() for key, own in tensors_in(build.folder, "rank1.*").items()}
    stored[key] = (stored[key := f"transformer.layers.1.{name}"].float() / 2).to(stored[key].dtype)
    save_file(stored, build.folder / "rank1.safetensors")
    assert caught in failed_checks(build.verify())


@pytest.mark.parametrize("is_right", [True, False])
def test_where_the_runtime_is_present_it_generates(wide, monkeypatch, is_right):
    """Against a stand-in for its LLM class, which runs the build in torch."""
    build, asked = trt(wide, "quant=fp8", "target.tp=2"), {}

    def generate(prompts, sampling):
        count = sampling.max_tokens
        found = loaded(build.folder).generate(
            torch.tensor(prompts), max_new_tokens=count, do_sample=False, eos_token_id=-1
        )
        return [
            SimpleNamespace(
                outputs=[SimpleNamespace(token_ids=found[0, -count:].tolist() if is_right else [9] * count)]
            )
        ]

    def llm(**options):
        asked.update(options)
        return SimpleNamespace(generate=generate, shutdown=asked.clear)

    monkeypatch.setitem(sys.modules, "tensorrt_llm", SimpleNamespace(LLM=llm, SamplingParams=SimpleNamespace))
    monkeypatch.setattr(engine, "installed", lambda: "1.3.0")
    for gpu, reason in (
        (Gpu("A100", 80, 2), "has no FP8"),
        (Gpu("H100", 90, 1), "2 ranks"),
        (Gpu("H100", 90, 2), None),
    ):
        monkeypatch.setattr(engine, "find_gpu", lambda gpu=gpu: gpu)
        found = engine.obstacle(build.folder, {"layout": "unified", "tp": 2, "pp": 1, "kv_cache": None})
        assert found is None if reason is None else reason in found
    verdict = build.verify()
    assert verdict["passed"] == is_right and not verdict["emulated"] and "TensorRT-LLM 1.3.0" in verdict["runtime"]
    assert asked == {}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("quant=fp8 target.device=a100", "(sm_80) has no FP8"),
        ("quant=int4_awq quant.kv_cache=fp8 target.device=sm_86", "has no FP8"),
        ("quant=int4_awq target.device=t4", "sm_80 or later"),
        ("quant=fp8 target.device=h10", "did you mean target.device=h100"),
        ("quant=fp8 target.tp=3", "one of: 1, 2, 4"),
        ("quant=fp8 target.pp=3", "one of: 1, 2"),
        ("quant=int4_awq target.tp=2", "multiples of 128"),
        ("quant=int4_awq quant.group_size=32", "64 or 128"),
        ("quant=int4_asym", "use quant=fp8"),
        ("quant=fp8 quant.ignored=[k_proj]", "runtimes fuse"),
        ("quant=fp8 quant.method=awq", "no scales to search"),
        ("quant=fp8 quant.kv_cache=int4", "fp8, int8"),
    ],
)
def test_the_plan_refuses(wide, words, expected):
    assert expected in refused(wide, "target=tensorrt_llm", *words.split())


def test_the_plan_refuses_what_has_no_class(tmp_path):
    words = ("target=tensorrt_llm", "quant=fp8")
    assert "no class of TensorRT-LLM" in refused(family("opt", tmp_path / "a"), *words)
    assert "remove target.layout" in refused(family("qwen3", tmp_path / "b"), *words, CLASSIC)
    assert "attention's scale" in refused(saved(new_model("gpt2"), tmp_path / "c"), *words, CLASSIC)
    assert any("for vLLM" in note for note in plan_of(tmp_path / "c", *words).notes)


def test_the_command_never_shows_emulation_as_a_pass_in_the_runtime(tmp_path):
    source = family("starcoder2", tmp_path)
    done, report = (
        qpipe(f"model={source}", *FP8, "target=tensorrt_llm", *SMALL, *CALIBRATED, "output=out"),
        report_of("out"),
    )
    assert report["verify"].items() >= {"status": "emulated", "passed": True, "ran_on_target_device": False}.items()
    assert "not in TensorRT-LLM" in done.stdout and AT_SCALE_ONE in done.stdout and "not measured" in done.stdout
    assert report["benchmark"]["modes"] == {} and "emulated" in (tmp_path / "out/report.html").read_text()
