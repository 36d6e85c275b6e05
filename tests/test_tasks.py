"""`verify.tasks`, against lm-evaluation-harness's own run of the source."""

import json
import random
from pathlib import Path

import lm_eval
import pytest
from lm_eval.api.metrics import mean
from lm_eval.tasks import TaskManager

from qpipe.evaluate import tasks
from qpipe.plan.keys import stage_inputs
from tests.models import make_model
from tests.packed_builds import WIDE
from tests.running import RTN, SMALL, Build, plan_of, qpipe, refused, report_of

WORDS = ["rain", "the tin", "café", "a", "thin ice", "in", "stone", "日本"]
ASKED = {"doc_to_text": "Q: {{question}}\nA:"}
TASKS = {
    "choose": ASKED | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "finish": ASKED | {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}", "num_fewshot": 1},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}"},
    "write": ASKED
    | {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    | {"generation_kwargs": {"until": ["\n", "e"], "max_gen_toks": 6}},
}


@pytest.fixture
def folder(tmp_path):
    """Its data is named from the working folder, as users write it."""
    draws, own = random.Random(0), tmp_path / "my tasks"
    rows = [
        {"question": " ".join(draws.choices(WORDS, k=4)), "choices": draws.sample(WORDS, 3), "label": at % 3}
        for at in range(24)
    ]
    own.mkdir()
    (own / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "my tasks/rows.jsonl"}}}
    for name, task in TASKS.items():
        (own / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test", **data, **task}))
    return own


@pytest.fixture(autouse=True)
def own_data_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "data"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "data")


def verified(model, *words):
    build = Build(model, *words, until="verify")
    return json.loads((build.root / "verify/verify.json").read_text("utf-8"))


def by_name(verdict):
    return {(own["task"], own["metric"]): own for own in verdict["tasks"]["results"]}


def test_the_sources_scores_are_the_harnesss_and_are_cached(tiny, folder, monkeypatch):
    found = by_name(verified(tiny, RTN, "verify.tasks=['my tasks']"))
    manager, arguments = TaskManager(include_path=folder, include_defaults=False), f"pretrained={tiny},dtype=float32"
    expected = lm_eval.simple_evaluate(
        "hf", arguments, list(TASKS), device="cpu", task_manager=manager, bootstrap_iters=0
    )["results"]
    assert {task for task, _ in found} == set(TASKS) and found["choose", "acc"]["source"] > 0
    for (task, metric), own in found.items():
        assert own["source"] == pytest.approx(expected[task][f"{metric},none"], rel=1e-3), (task, metric)
    assert found["read", "bits_per_byte"]["flips"] is None and found["choose", "acc"]["flips"] is not None
    asked, values_of = [], tasks.values_of
    monkeypatch.setattr(tasks, "values_of", lambda runner, *rest: asked.append(runner.name) or values_of(runner, *rest))
    verified(tiny, "quant=int8", "verify.tasks=['my tasks']")
    assert len(asked) == 1 and asked[0].startswith("OpenVINO")


@pytest.mark.parametrize(
    ("words", "runtime"),
    [
        ("target=openvino quant=int8", "OpenVINO"),
        ("target=gguf quant=q8_0", "llama.cpp"),
        ("target=gptq quant=int8", "qpipe's torch"),
        ("target=mlx quant=int8", "mlx"),
        ("target=vllm quant=int8", "vLLM"),
    ],
)
def test_each_runtime_gives_an_8_bit_build_the_sources_scores(tmp_path, folder, words, runtime):
    chosen = "verify.tasks=['my tasks/finish.yaml','my tasks/write.yaml']"
    verdict = verified(make_model(tmp_path / "m", **WIDE), *words.split(), RTN, chosen, "verify.task_limit=6")
    found = by_name(verdict)["finish", "perplexity"]
    assert verdict["passed"] and verdict["tasks"]["runtime"].startswith(runtime) and len(by_name(verdict)) == 3
    assert found["documents"] == 6 and found["recovery"] == pytest.approx(1, abs=0.15) and found["recovery"] != 1


def test_the_interval_is_paired_and_flips_count_both_ways():
    source = [1, 0] * 200
    found = tasks.compared(source, [0, 1] * 10 + [0, 0] * 10 + source[40:], mean, True)
    assert (found["recovery"], found["flips"]) == (0.95, 0.075)
    assert found["recovery_interval"] == pytest.approx([0.897, 1.003], abs=0.01)  # 0.95 ± 1.96 √30 / 200
    assert tasks.compared(source, source, mean, True)["recovery_interval"] == [1, 1]
    assert tasks.compared([0, 0], [1, 0], mean, True)["recovery"] is None


def test_the_gate_fails_a_build_and_keeps_its_grade(tiny, folder):
    words = [f"model={tiny}", "quant=int8", *SMALL, "verify.tasks=['my tasks/choose.yaml']", "output=out"]
    done = qpipe(*words, "verify.min_recovery=1.5", status=3)
    assert "the task gate failed: choose (acc)" in done.stderr and "recovery" in Path("out/report.html").read_text()
    assert report_of("out")["verify"]["grade"] == "near-lossless"
    qpipe(*words, "verify.min_recovery=0.5")
    qpipe("publish", "out", "me/tiny", "--to", "repo")
    assert "choose, acc" in (card := Path("repo/README.md").read_text("utf-8")) and "my tasks" not in card


def test_changed_data_is_another_key(tiny, folder):
    def key():
        return stage_inputs(plan_of(tiny, "verify.tasks=['my tasks']"), ("verify",))

    before, rows = key(), folder / "rows.jsonl"
    assert key() == before
    rows.write_text(rows.read_text().replace('"label": 0', '"label": 1', 1))
    assert key() != before


def test_mistakes_are_refused_in_the_plan(tiny, folder):
    assert "without tasks" in refused(tiny, "verify.min_recovery=0.9")
    assert "does not exist" in refused(tiny, "verify.tasks=[./absent]")
    assert "did you mean hellaswag?" in refused(tiny, "verify.tasks=[helaswag]")
    assert "=0.97?" in refused(tiny, "verify.tasks=['my tasks']", "verify.min_recovery=97")
    (folder / "copy.yml").write_text((folder / "read.yaml").read_text())
    assert plan_of(tiny, "verify.tasks=['my tasks/copy.yml']").tasks.names == ("read",)
    assert "both define read" in refused(tiny, "verify.tasks=['my tasks']")
    (folder / "copy.yml").rename(folder / "both.yaml").write_text("group: both\ntask: [read, choose]")
    assert plan_of(tiny, "verify.tasks=['my tasks']").tasks.names == ("both", "finish", "write")
    (folder / "rows.jsonl").unlink()
    assert "rows.jsonl" in refused(tiny, "verify.tasks=['my tasks']")
    for text in ("task: [", "task: read\noutput_type: loglikelihood"):
        (folder / "read.yaml").write_text(text)
        assert "read.yaml" in refused(tiny, "verify.tasks=['my tasks/read.yaml']")
