"""A stage's key holds the code that the stage runs, and no other."""

import shutil
import sys
import threading
from pathlib import Path

import pytest

from qpipe.config.schema import STAGES
from qpipe.plan.keys import stage_code, stage_inputs
from qpipe.support import code
from tests.models import make_model
from tests.packed_builds import WIDE
from tests.running import CALIBRATED, ROOT, RTN, W8A8, Build, plan_of


def changed_by(file, plan, tmp_path, monkeypatch):
    copy = shutil.copytree(ROOT / "qpipe", tmp_path / "qpipe", ignore=shutil.ignore_patterns("__pycache__", "corpus"))
    before = stage_inputs(plan, STAGES)
    (copy / file).write_text((copy / file).read_text("utf-8") + "# changed\n", "utf-8")
    monkeypatch.setattr(code, "_ROOT", copy)
    code.code_hash.cache_clear()
    after = stage_inputs(plan, STAGES)
    code.code_hash.cache_clear()
    return {stage for stage in STAGES if before[stage] != after[stage]}


@pytest.mark.parametrize(
    ("file", "stages"),
    [
        ("report/summary.py", set()),
        ("cli/terminal.py", set()),
        ("plan/estimates.py", set()),
        ("targets/gguf/writer.py", set()),
        ("targets/openvino/writer.py", {"export", "benchmark"}),
        ("targets/openvino/verification.py", {"verify"}),
        ("targets/openvino/timing.py", {"benchmark"}),
        ("solver/compensation.py", {"quantize"}),
        ("model/stream.py", {"quantize", "verify"}),
    ],
)
def test_a_change_reaches_only_the_stages_that_run_it(tiny, file, stages, tmp_path, monkeypatch):
    assert changed_by(file, plan_of(tiny), tmp_path, monkeypatch) == stages


def test_plain_rounding_does_not_hold_the_solver(tiny, tmp_path, monkeypatch):
    assert not changed_by("solver/compensation.py", plan_of(tiny, RTN), tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "words",
    [
        ("quant.bits_per_weight=6", *CALIBRATED),
        W8A8,
        ("quant.method=nncf",),
        ("target=gguf", "quant=q4_0", "quant.method=imatrix", *CALIBRATED),
        ("target=gptq", RTN),
        ("target=compressed_tensors", "quant=fp8", *CALIBRATED),
        ("target=tensorrt_llm", "quant.kv_cache=fp8", RTN, *CALIBRATED),
    ],
    ids=lambda words: words[0],
)
def test_every_function_that_a_stage_calls_is_in_its_key(words, tmp_path):
    build, own = Build(make_model(tmp_path / "m", **WIDE), *words, until="plan"), str(ROOT / "qpipe")
    for name in STAGES:
        stage, files = build.stage(name), set()
        module = __import__(f"qpipe.stages.{name}", fromlist=["run"])

        def watch(frame, event, argument, files=files):
            files.add(frame.f_code.co_filename)

        threading.settrace(watch)
        sys.settrace(watch)
        try:
            module.run(stage)
        finally:
            sys.settrace(None)
            threading.settrace(None)
        called = {Path(file) for file in files if file.startswith(own)}
        assert called and called <= set(code.imported_by(*stage_code(build.plan, name)).values()), name
