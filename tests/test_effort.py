"""quant.effort and quant.max_time."""

import pickle
import re
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from qpipe.checkpoint.tensors import map_file
from qpipe.plan import effort, estimates
from qpipe.report.solver import COMPARISON, comparison_notes
from qpipe.solver import costs, driver
from qpipe.solver.calibration.samples import shared_fraction
from qpipe.solver.methods import TOKENS_FILE
from qpipe.solver.techniques import Techniques
from qpipe.support import speed, units
from qpipe.support.files import read_json
from tests.running import RTN, SMALL, Build, hashes, plan_of, qpipe, refused, report_of
from tests.test_new_families import error_of


def at_speed(monkeypatch, flops):
    for module in (costs, estimates):
        monkeypatch.setattr(module, "flops_a_thread", lambda: flops)


def solver_seconds(plan):
    return estimates.stage_costs(plan)["quantize"].seconds


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("30m", 1800), (" 30 Min ", 1800), ("1h30m", 5400), ("1.5 hours", 5400), ("2d", 172800)],
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        *(([f"quant.max_time={text}"], "is no duration") for text in ("30", "0m", "-5m", "1:30", "soon", "5ms")),
        (["quant.max_time=5m", "quant.effort=high"], "remove one of them"),
        (["quant.effort=high", RTN], "quant.effort cannot apply"),
        (["quant.max_time=5m", "quant=int8"], "quant.max_time cannot apply"),
        (["quant.effort=hihg"], "high"),
        (["quant.max_time=1s", "quant.method=gptq"], "too short for the solver"),
    ],
)
def test_refusals(tiny, words, cause):
    assert cause in refused(tiny, *words)


def test_more_effort_gives_less_error_and_fast_beats_plain_rounding(tiny):
    builds = [Build(tiny, *words, until="quantize") for words in ([RTN], ["quant.effort=fast"], [])]
    errors = [error_of(own, tiny) for own in builds]
    assert errors[0] > 1.3 * errors[1] and errors[1] > errors[2]
    again = Build(tiny, "quant.effort=fast", "threads=3", until="quantize")
    assert hashes(again.root / "quantize") == hashes(builds[1].root / "quantize")


def test_the_users_own_settings_outrank_the_effort(tiny):
    def chosen(*words):
        plan = plan_of(tiny, *words)
        return plan.calibration.tokens, plan.method.options(plan.settings.quant)["techniques"]["correction"]

    assert [chosen(f"quant.effort={own}") for own in ("fast", "normal", "high")] == [
        (3072, 0),
        (16384, 0.5),
        (65536, 1),
    ]
    assert chosen("quant.effort=fast", "calib.samples=2", "calib.seq_len=9", "quant.solver.correction=1") == (18, 1)
    assert chosen("quant.effort=high", "quant.method=gptq") == (65536, 0)


def test_a_longer_limit_buys_more_and_each_choice_fits(tiny, monkeypatch):
    at_speed(monkeypatch, 1e7)
    found = []
    for minutes in (2**power for power in range(11)):
        plan = plan_of(tiny, f"quant.max_time={minutes}m", "threads=1")
        assert solver_seconds(plan) <= 60 * minutes and plan.settings.quant.max_time is None
        found.append(
            (plan.calibration.tokens, plan.settings.quant.effort) if plan.calibration else (0, plan.method_name)
        )
    assert found == sorted(found) and {kind for _, kind in found} >= {"rtn", "normal", "high"}


def test_the_time_that_a_refusal_names_is_enough(tiny, monkeypatch):
    at_speed(monkeypatch, 1e7)
    enough = re.search(r"set (quant.max_time=\w+)", refused(tiny, "quant.method=corrected", "quant.max_time=1s"))[1]
    assert plan_of(tiny, "quant.method=corrected", enough).settings.quant.effort == "fast"
    assert "WARNING: the weights are rounded without data" in str(plan_of(tiny, "quant.max_time=1s").notes)


def test_a_run_of_over_an_hour_is_told_what_fast_takes(tiny, monkeypatch):
    assert "quant.effort=fast" not in str(plan_of(tiny).notes)
    at_speed(monkeypatch, 1e6)
    fast = estimates.stage_costs(plan_of(tiny, "quant.effort=fast"))
    assert f"would take about {units.duration(sum(own.seconds for own in fast.values()))}" in str(plan_of(tiny).notes)
    assert effort.solver_seconds(plan_of(tiny).settings, plan_of(tiny).info) == solver_seconds(plan_of(tiny))


def test_a_build_under_a_limit_is_reproduced_from_what_was_chosen(tiny):
    shown = qpipe(f"model={tiny}", *SMALL, "quant.max_time=10h", "calib.samples=4", "until=export", "output=out").stdout
    assert "at high effort" in shown and re.search(
        r"load [\d.]+ s, calibrate [\d.]+ s, quantize [\d.]+ s, export", shown
    )
    assert {key: report_of("out")["settings"]["quant"][key] for key in ("effort", "max_time")} == {
        "effort": "high",
        "max_time": None,
    }
    qpipe("reproduce", "out")


def test_the_speed_is_measured_once_for_a_cache(monkeypatch):
    first = speed.flops_a_thread.__wrapped__()
    monkeypatch.setattr(speed, "_measured", lambda: 1.0)
    assert speed.flops_a_thread.__wrapped__() == first > 1


HIGH = ("quant.effort=high", "calib.samples=8", "calib.seq_len=64")


def parts_of(build):
    return {name: own for name, own in hashes(build.root / "quantize").items() if name != COMPARISON}


def test_high_gives_the_normal_build_where_its_own_is_worse_on_text_that_neither_saw(tiny, monkeypatch):
    normal, build, run = (
        Build(tiny, *HIGH[1:], until="quantize"),
        Build(tiny, *HIGH, until="calibrate"),
        driver.run_solver,
    )
    cut = map_file(build.root / "calibrate" / TOKENS_FILE)
    assert (
        len(cut["tokens"]) == 8
        and shared_fraction(cut["held_back"], np.concatenate([cut["tokens"], cut["normal"]])) == 0
    )

    def spoilt(task):
        plain = asdict(Techniques(feedback=False, correction=0, search=False, balance=False, weighting=False))
        run(task if task.samples == "normal" else replace(task, options=task.options | {"techniques": plain}))

    monkeypatch.setattr(driver, "run_solver", spoilt)
    build.run("quantize")
    found = read_json(build.root / "quantize" / COMPARISON)
    assert found["kl"]["high"] > found["kl"]["normal"] and parts_of(build) == parts_of(normal)
    assert comparison_notes(found)[0].endswith("so the normal build is kept.")
    monkeypatch.delattr(driver, "run_solver")  # a run that was killed while it copied solves nothing again
    (build.root / "quantize" / "block-0001.safetensors").unlink()
    build.run("quantize")
    assert parts_of(build) == parts_of(normal)


def test_high_keeps_to_the_samples_and_says_when_it_can_hold_none_back(tiny, tmp_path):
    cut = map_file(Build(tiny, HIGH[0], "calib.samples=6", HIGH[2], until="calibrate").root / "calibrate" / TOKENS_FILE)
    assert len(cut["tokens"]) == 6 and len(cut["held_back"]) == 2
    (text := tmp_path / "short.txt").write_text("The quick brown fox jumps over the lazy dog, again and again. " * 2)
    build = Build(tiny, HIGH[0], f"calib.source={text}", until="quantize")
    assert "too few to hold any back" in comparison_notes(read_json(build.root / "quantize" / COMPARISON))[0]


def test_a_table_is_cut_in_a_new_process_that_never_imports_torch(tiny, tmp_path):
    parquet.write_table(
        pyarrow.table({"text": ["Rivers run down to the sea. " * 40] * 9}), path := tmp_path / "a.parquet"
    )
    build = Build(tiny, *HIGH[1:], f"calib.source={path}", until="calibrate")
    before = hashes(build.root / "calibrate")
    (tmp_path / "stage").write_bytes(pickle.dumps(replace(build.stage("calibrate"), saved=str)))
    script = """import pickle, sys
from qpipe.stages.calibrate import run
run(pickle.load(open("stage", "rb")))
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert hashes(build.root / "calibrate") == before
