"""target=vllm, and what the other targets say of vLLM, against vLLM's own loader and engine."""

import os
import random
from pathlib import Path
from unittest.mock import patch

import pytest

from qpipe.config.schema import BenchmarkSettings
from qpipe.errors import Refusal
from qpipe.targets._transformers.vllm_types import vllm_types
from qpipe.targets.vllm import accepts, environment
from tests import walk_vllm
from tests.models import edit_json, make_model
from tests.packed_builds import built, verified
from tests.running import RTN, SMALL, failed_checks, path_without, plan_of, qpipe, refused, report_of
from tests.vllm_runs import loaded, warm_vllm
from tests.zoo import write_tiny

DEVICES = ("cpu", "t4", "a100", "rtx4090", "h100", "b200", "rtx5090")
FLOATS = ("fp8", "fp8_dynamic", "fp8_block", "nvfp4", "nvfp4a16", "mxfp4", "w8a8_dynamic")
INTEGERS = ("int4_sym", "int4_asym", "int8", "int8 quant.symmetric=false", "int3_sym", "int2_asym")
GROUPED = ("int4_sym quant.group_size=32", "int4_sym quant.group_size=-1", "int4_asym quant.group_size=-1")
# A part of the name of vLLM's class for each kernel that the plan names; the first that matches.
CLASSES = {"Cutlass": "CUTLASS", "Marlin": "Marlin", "Machete": "Machete", "Humming": "Humming", "Triton": "Triton"}
CLASSES |= {"CPUWNA16": "WNA16", "CPUInt8": "oneDNN", "CPUExperts": "AMX", "Torch": "torch"}
CURRENT = (
    *("deepseek_v3", "falcon_h1", "gemma3", "gemma4_text", "glm4_moe", "gpt2", "ministral3", "lfm2"),
    *("llama4_text", "minimax_m2", "mixtral", "nemotron_h", "phi3", "qwen3_5_moe_text", "qwen3_vl", "starcoder2"),
)


@pytest.fixture(scope="module", autouse=True)
def vllm():
    with warm_vllm():
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, one = tmp_path_factory.mktemp("models"), {"num_hidden_layers": 1}
    return {
        "dense": make_model(folder / "dense", hidden_size=256, intermediate_size=512, **one),
        "narrow": make_model(folder / "narrow", hidden_size=192, intermediate_size=320, **one),
        "mixture": write_tiny(
            "qwen3_moe", folder / "mixture", hidden_size=256, moe_intermediate_size=256, head_dim=64, **one
        ),
        "narrow mixture": write_tiny("qwen3_moe", folder / "other", hidden_size=192, moe_intermediate_size=64, **one),
    }


def words_of(recipe):
    return f"quant={recipe}".split()


def kernels_in(answer):
    return {next(name for part, name in CLASSES.items() if part in own) for own in answer["kernels"].values()}


def named_in(text):
    return {name for name in CLASSES.values() if name in text}


def check_against_vllm(model, recipe, device, ranks):
    """Whether the plan accepts it."""
    words = (*words_of(recipe), f"target.device={device}", f"target.tp={ranks}")
    try:
        build = built(model, "vllm", *words)
    except Refusal:
        return False
    answer = loaded(build.folder, device, ranks)
    assert "error" not in answer, (model.name, words)
    assert kernels_in(answer) == named_in(build.plan.runtimes["vLLM"].detail), (model.name, words)
    return True


def combinations():
    kinds = ("dense", "narrow", "mixture", "narrow mixture")
    recipes = (*INTEGERS, *GROUPED, *FLOATS)
    return [(kind, own, device, ranks) for kind in kinds for own in recipes for device in DEVICES for ranks in (1, 4)]


def test_what_the_plan_accepts_vllm_loads_with_the_kernel_that_is_named(models):
    """QPIPE_ALL_COMBINATIONS=1 tries every one, which takes some minutes."""
    every = combinations()
    chosen = every if os.environ.get("QPIPE_ALL_COMBINATIONS") else random.Random(0).sample(every, 90)
    accepted = [check_against_vllm(models[kind], *rest) for kind, *rest in chosen]
    assert 0.5 < sum(accepted) / len(accepted) < 0.9


@pytest.mark.parametrize(
    ("kind", "recipe", "more", "fix"),
    [
        ("dense", "int8", "target.device=cpu", "quant=w8a8_dynamic"),
        ("dense", "nvfp4a16", "target.device=cpu", "quant=int4_sym"),
        ("dense", "mxfp4", "target.device=t4", "quant=nvfp4a16"),
        ("mixture", "int8 quant.symmetric=false", "target.device=a100", "quant.symmetric=true"),
        ("mixture", "int4_sym quant.group_size=-1", "target.device=h100", "quant.group_size=64"),
        ("narrow", "int4_sym quant.group_size=64", "target.tp=2", "quant.group_size=32"),
    ],
)
def test_what_the_plan_refuses_vllm_does_too_and_the_fix_works(kind, recipe, more, fix, models):
    assert fix in refused(models[kind], "target=vllm", *words_of(recipe), more)
    with patch.object(accepts, "check_formats"), patch.object(accepts, "loading"):
        build = built(models[kind], "vllm", *words_of(recipe), more)
    target = build.plan.settings.target
    assert "error" in loaded(build.folder, target.device, target.tp)
    kept = [own for own in words_of(recipe) if own.partition("=")[0] != fix.partition("=")[0]]
    assert "error" not in loaded(built(models[kind], "vllm", *kept, fix, more).folder, target.device, target.tp)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *(("dense", own) for own in ("int4_asym", "int8", "int3_sym", "fp8 quant.kv_cache=fp8", "fp8_block", "nvfp4")),
        ("dense", "w8a8_smoothquant quant.method=auto"),
        *(("mixture", own) for own in ("int4_asym", "int8", "fp8_dynamic", "nvfp4a16", "mxfp4", "w8a8_dynamic")),
        ("mixture", "int4_sym quant.method=gptq quant.bits_per_weight=8 target.tp=2"),
    ],
)
def test_recipes_run(kind, recipe, models):
    device = "b200" if recipe == "nvfp4" else "h100"
    verdict = verified(built(models[kind], "vllm", *words_of(recipe), f"target.device={device}", "verify.max_kl=9"))
    assert verdict["runtime"] == "vLLM 0.35.0 with stand-ins for its kernels" and verdict["emulated"]
    assert verdict["behaviour"]["runtime"] == verdict["runtime"] and list(verdict["other_kl"]) == [
        "in vLLM, in bfloat16"
    ]
    assert any("not the kernels" in note for note in verdict["notes"]) and verdict["kl"] > 0


@pytest.mark.parametrize("model_type", CURRENT)
def test_the_record_of_types_holds(model_type, tmp_path):
    types = vllm_types()
    assert model_type in types.runs
    for name in walk_vllm.RECIPES:
        loads = walk_vllm.LOADS if model_type in types.loads[name] else types.fails[name].get(model_type)
        assert walk_vllm.tried(model_type, name, tmp_path) == (
            walk_vllm.RUNS if name == "compressed_tensors" else loads
        )


@pytest.mark.parametrize(
    ("target", "kind", "recipe", "loads"),
    [
        *(("gptq", "dense", own, True) for own in ("int4_sym", "int8", "int4_sym target.gptq_v2=true")),
        *(("gptq", "dense", own, False) for own in ("int4_asym", "int3_sym", "int8 quant.symmetric=false")),
        *(("gptq", "mixture", own, True) for own in ("int4_sym", "int8")),
        *(("awq", kind, "int4_sym", True) for kind in ("dense", "narrow", "mixture")),
        *(("compressed_tensors", "dense", own, True) for own in ("int8", "int3_sym", "int2_asym")),
        ("compressed_tensors", "mixture", "int8", True),
        ("compressed_tensors", "mixture", "int8 quant.symmetric=false", False),
        *(("tensorrt_llm", "dense", own, True) for own in ("fp8 quant.kv_cache=fp8", "fp8_block", "nvfp4a16")),
        *(
            ("tensorrt_llm", "mixture", own, own in ("fp8", "nvfp4a16"))
            for own in ("fp8", "nvfp4a16", "fp8_dynamic", "fp8_block")
        ),
        *(("tensorrt_llm", "dense", own, False) for own in ("int4_sym", "mxfp4", "fp8 target.layout=classic")),
    ],
)
def test_every_build_says_whether_vllm_loads_it(target, kind, recipe, loads, models):
    build = built(models[kind], target, *words_of(recipe))
    said, answers = build.plan.runtimes["vLLM"], [loaded(build.folder, own) for own in ("a100", "h100", "b200")]
    assert said.loads == loads == all("error" not in own for own in answers), answers
    if loads and target != "tensorrt_llm":
        assert named_in(said.detail) == set().union(*map(kernels_in, answers))


def test_faults_that_only_vllm_sees_fail_the_build(tmp_path):
    build = built(write_tiny("ministral3", tmp_path / "m"), "vllm", "quant=int4_sym")
    edit_json(build.folder / "config.json", llama_4_scaling={"original_max_position_embeddings": 8, "beta": 1})
    assert "vLLM's logits" in (failed := failed_checks(build.verify())) and "logits" not in failed
    edit_json(build.folder / "config.json", architectures=["Qwen3ForCausalLM"], attention_bias=True)
    assert "not initialized" in failed_checks(build.verify())["vLLM"]


def test_the_plan_fits_the_grid_and_names_the_ranks_that_divide(models):
    def grids(kind, *words):
        return set(map(str, plan_of(models[kind], "target=vllm", *words).formats.values()))

    assert grids("dense", "quant=int8") == {"int8 sym per row"} and grids("mixture", "quant=int8") == {"int8 sym g128"}
    assert [grids("dense", f"target.tp={own}") for own in (2, 4)] == [{"int4 sym g128"}, {"int4 sym g64"}]
    assert "one of: 1, 2, 4." in refused(models["dense"], "target=vllm", "target.tp=3")
    assert "did you mean target.device=h100?" in refused(models["dense"], "target=vllm", "target.device=gpu")


def test_llama_4_with_zero_points_is_refused_as_vllm_would_compute_it_wrongly(tmp_path):
    model = write_tiny("llama4_text", tmp_path / "m", **walk_vllm.CHANGES["llama4_text"])
    assert "quant.symmetric=true" in refused(model, "target=vllm", "quant=int4_asym")
    with patch.object(accepts, "check_formats"), patch.object(accepts, "loading"):
        assert "vLLM's logits" in failed_checks(built(model, "vllm", "quant=int4_asym").verify())


def test_a_type_that_vllm_fails_on_is_refused(tmp_path):
    assert "fails on a tiny xglm" in refused(write_tiny("xglm", tmp_path / "m"), "target=vllm")


def test_without_vllm_the_plan_says_so_and_the_report_does_not_claim_it(tiny):
    env = {"PATH": path_without("vllm")}
    assert "qpipe setup vllm" in qpipe(f"model={tiny}", "target=vllm", RTN, env=env, status=2).stderr
    qpipe(f"model={tiny}", "target=vllm", RTN, "until=export", "output=out", env=env)
    assert report_of("out")["verify"]["runtime"] is None


def test_the_command_shows_the_runtimes_in_the_plan_the_page_and_the_card(models):
    shown = qpipe(f"model={models['dense']}", "target=vllm", "target.tp=2", RTN, *SMALL, "output=out").stdout
    report = report_of("out")
    assert report["verify"]["status"] == "emulated" and report["benchmark"]["modes"] == {}
    assert "vLLM, rank 2 of 2" in [own["name"] for own in report["verify"]["fidelity"]["checks"]]
    for text in (shown, Path("out/report.html").read_text(), Path("out/README.md").read_text()):
        assert "yes (for h100 x 2: Machete" in text


def test_a_vllm_with_a_device_is_timed(models):
    """The stand-ins play the device."""
    build = built(models["dense"], "vllm", "quant=int4_sym")
    with patch.object(environment, "find", lambda: environment.Installation("", environment.VERSION, "CPU")):
        figures = build.plan.target.benchmark(build.folder, BenchmarkSettings(8, 4, 1), 1)
    assert figures["device"] == "cpu" and all(own > 0 for own in figures["modes"]["vLLM"].values())
