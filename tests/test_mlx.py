"""MLX builds in mlx-lm, and mlx-lm's own builds in qpipe."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from qpipe.errors import Refusal
from qpipe.targets.mlx import accepts, running
from tests.logits import TOKENS
from tests.models import edit_json, make_model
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
from tests.running import RTN, SMALL, failed_checks, plan_of, qpipe, refused, report_of
from tests.test_quantized_sources import streamed
from tests.test_solver import kl
from tests.zoo import write_tiny

AUTO, ANY_ERROR = "quant.method=auto", "verify.max_kl=9"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("mlx") / "wide", attention_bias=True, **WIDE)


@pytest.mark.parametrize(
    "words",
    [
        f"quant=int2_asym quant.group_size=32 {AUTO}",
        "quant=int3_sym quant.all_layers=true",
        f"quant=int4_asym {AUTO} quant.ignored=[o_proj]",
        "quant.bits=5 quant.group_size=128",
        f"quant.bits=6 {AUTO}",
        "quant=int8 quant.group_size=32",
        f"quant.bits_per_weight=4.9 {AUTO}",
    ],
)
def test_recipes_run_in_mlx_lm_in_one_float_type_and_load_back(wide, words):
    build = built(wide, "mlx", *words.split(), ANY_ERROR)
    assert verified(build)["runtime"].startswith("mlx-lm")
    stored = tensors_in(build.folder)
    assert {own.dtype for own in stored.values()} == {torch.bfloat16, torch.uint32}
    assert "model.embed_tokens.scales" in stored and "lm_head.biases" in stored
    assert_near(logits(loaded(build.folder)), expected_of(build))
    assert_near(streamed(build.folder), expected_of(build))


@pytest.mark.parametrize("kind", sorted(accepts.TYPES))
def test_every_listed_type_runs(kind, tmp_path):
    verified(build := built(write_tiny(kind, tmp_path / "m"), "mlx", ANY_ERROR, "verify.samples=1"))
    assert_near(logits(loaded(build.folder)), expected_of(build), 1e-3)  # transformers reads the config as before


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe"])
def test_solved_experts_are_stacked_and_load_back(case, tmp_path):
    build = built(family(case, tmp_path), "mlx", AUTO, ANY_ERROR)
    assert any(name.endswith("switch_mlp.gate_proj.scales") for name in load_file(build.folder / "model.safetensors"))
    verified(build)
    assert_near(logits(loaded(build.folder)), expected_of(build))
    assert_near(streamed(build.folder), expected_of(build))


def test_the_solver_beats_rounding(wide):
    assert kl(wide, "target=mlx", AUTO) < 0.7 * kl(wide, "target=mlx", RTN)


def test_a_budget_is_kept(wide):
    build = built(wide, "mlx", AUTO, "quant.max_size=0.3MB")
    assert 0.25e6 < sum(path.stat().st_size for path in build.folder.iterdir()) <= 0.3e6
    assert any(isinstance(own, dict) for own in config_of(build)["quantization"].values())


def test_mlx_lms_own_conversion_reads_as_it_runs(wide, tmp_path):
    from mlx_lm import convert

    convert(str(wide), str(folder := tmp_path / "theirs"), quantize=True, q_bits=3, q_group_size=32)
    expected = running.logits_of(running.loaded(folder, in_float32=True), np.array(TOKENS))
    assert_near(streamed(folder), expected)
    assert_near(logits(model := loaded(folder)), expected)
    with pytest.raises(Refusal, match="copy the checkpoint's folder"):
        model.save_pretrained(tmp_path / "saved")


def test_a_setting_that_mlx_lm_reads_otherwise_fails_verification(wide):
    build = built(wide, "mlx")
    edit_json(build.folder / "config.json", rope_traditional=True)
    assert "logits" in failed_checks(build.verify())


def test_the_command_builds_verifies_and_times(wide):
    shown = qpipe(f"model={wide}", "target=mlx", RTN, *SMALL, "output=out").stdout
    assert "not on Metal's" in shown and "int4 affine g64" in shown
    assert report_of("out")["benchmark"]["modes"]["default"]["tokens_per_second"] > 0
    shutil.copytree("out/model", "theirs")
    qpipe("compare", "theirs", f"model={wide}", *SMALL, "output=compared")
    (row,) = csv.DictReader(Path("compared/report.csv").read_text().splitlines())
    assert "mlx-lm" in row["runtime"]
    assert float(row["kl"]) == pytest.approx(report_of("out")["verify"]["kl"], rel=0.05)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("quant=q4_k_m", "use quant=int4_asym"),
        ("quant=nvfp4a16", "use quant=int4_asym"),
        ("quant=none", "use quant=int4_asym"),
        ("quant.group_size=16", "set quant.group_size=64"),
        ("quant.ratio=0.5", "set quant.bits_per_weight"),
        ("quant.kv_cache=fp8", "remove quant.kv_cache"),
        ("target.device=npu", "gpu, cpu"),
    ],
)
def test_what_mlx_cannot_hold_is_refused(wide, words, expected):
    assert expected in refused(wide, "target=mlx", *words.split())


def test_widths_families_and_a_missing_runtime_are_refused(wide, tmp_path, monkeypatch):
    narrow = make_model(tmp_path / "m", intermediate_size=96)
    assert "set quant.group_size=32" in refused(narrow, "target=mlx", "quant.group_size=64")
    assert "int4 affine g32" in map(str, plan_of(narrow, "target=mlx").formats.values())
    assert "types that qpipe writes for MLX" in refused(family("gpt2", tmp_path), "target=mlx")
    monkeypatch.setattr(accepts, "installed", lambda: None)
    assert "extra `mlx`" in refused(wide, "target=mlx") and plan_of(wide, "target=mlx", "until=export")
