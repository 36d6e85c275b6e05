"""Scores with their intervals, the findings on answers, and the grade that they make."""

import json

import numpy as np
import pytest
import torch
from scipy import stats

from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.evaluate import behaviour, intervals
from qpipe.evaluate.grades import grade_of
from qpipe.evaluate.questions import LONG, NEEDLE, TOOL_CALL, questions_for
from qpipe.evaluate.runner import Question, Reply, Runner, prompt_of
from qpipe.evaluate.scores import Scores
from qpipe.evaluate.source_side import SourceSide
from qpipe.solver.calibration.samples import cut_samples
from qpipe.targets import target_of
from qpipe.targets.judging import Judging
from qpipe.targets.trial import Outcome
from tests.models import END, TEMPLATE, edit_tensors, make_model
from tests.packed_builds import WIDE
from tests.running import RTN, Build, qpipe, report_of

FINE = {"kl": 0.004, "kl_p99": 0.03, "top1_sure": 1.0, "behaviour": {"missed": 1, "judged": 10}}


@pytest.mark.parametrize(
    ("changes", "grade"),
    [
        ({}, "near-lossless"),
        ({"kl": 0.07}, "good"),
        ({"kl": 0.29}, "degraded"),
        ({"kl": 1.01}, "broken"),
        ({"kl_p99": 4}, "degraded"),
        ({"top1_sure": 0.85}, "degraded"),
        ({"top1_sure": None}, "near-lossless"),
        ({"behaviour": {"missed": 6, "judged": 10}}, "degraded"),
        ({"other_kl": {"with the KV cache": 0.5}}, "degraded"),
    ],
)
def test_the_worst_figure_sets_the_grade_and_is_the_reason(changes, grade):
    found, reasons = grade_of(FINE | changes)
    assert found == grade and len(reasons) == (grade != "near-lossless")


def test_scores_are_those_of_torch_and_scipy():
    generator, scores, by_sample = torch.Generator().manual_seed(0), Scores(), []
    for _ in range(8):
        source = 4 * torch.randn(100, 30, generator=generator)
        build = source + torch.randn(100, 30, generator=generator)
        scores.add(np.zeros(100, int), source.numpy(), build.numpy())
        by_sample.append((stats.entropy(source.softmax(1), build.softmax(1), axis=1), source, build))
    kl, source, build = (np.concatenate(own) for own in zip(*by_sample, strict=True))
    means, found = kl.reshape(8, -1).mean(1), scores.summary() | scores.spread()
    is_sure = torch.tensor(source).softmax(1).amax(1).numpy() > 0.5
    assert found["kl_interval"] == pytest.approx(stats.t.interval(0.95, 7, means.mean(), stats.sem(means)), rel=1e-3)
    assert [found["kl"], found["kl_p99"]] == pytest.approx([kl.mean(), np.quantile(kl, 0.99)], rel=1e-4)
    assert found["top1_sure"] == pytest.approx((source.argmax(1) == build.argmax(1))[is_sure].mean())


def test_builds_are_told_apart_by_pairs_though_their_intervals_overlap():
    runs = [0.1, 0.3, 0.2, 0.5, 0.1, 0.4, 0.2, 0.3]
    assert not intervals.are_alike(runs, [1.1 * own for own in runs])
    assert intervals.are_alike(runs, [own + 0.01 * (-1) ** at for at, own in enumerate(runs)])


def test_each_token_knows_its_kind_of_text(tiny, tmp_path):
    rows = [{"text": "a" * 300}, {"messages": [{"role": "user", "content": "b" * 300}]}] * 3
    (tmp_path / "mixed.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = load_tokenizer(tiny)
    samples = cut_samples([tmp_path / "mixed.jsonl"], tokenizer, 6, 200, with_kinds=True)
    for letter, kind in (("a", "text"), ("b", "chat")):
        kinds = samples.kinds[samples.tokens == tokenizer.convert_tokens_to_ids(letter)]
        assert len(kinds) > 400 and set(kinds) == {kind}


@pytest.mark.parametrize(
    ("source", "build", "finding"),
    [
        (Reply("Paris.", True), Reply(" Paris.", True), "same"),
        (Reply("Paris.", True), Reply("It is paris", True), "differs"),
        (Reply("Paris.", True), Reply("Lyon.", True), "misses the answer"),
        (Reply("Nice.", True), Reply("Lyon.", True), "differs"),
        (Reply("Paris, on the Seine, which", False), Reply("Paris Paris Paris Paris Paris", False), "loops"),
        (Reply("Paris or Paris or Paris or Paris", False), Reply("Paris Paris Paris Paris Paris", False), "differs"),
        (Reply("Paris.", True), Reply("Paris. Who wrote Hamlet? A", False), "runs on"),
    ],
)
def test_only_what_the_source_does_better_is_held_against_a_build(tiny, source, build, finding):
    assert behaviour.finding_of(Question("chat", 40, key="Paris"), source, build, load_tokenizer(tiny)) == finding


def test_the_questions_follow_the_template_and_fit_the_context(tiny):
    tokenizer = load_tokenizer(tiny)
    plain = questions_for(tokenizer, True, 40, 2048, 700)
    assert TOOL_CALL not in {own.kind for own in plain} and plain[-1].kind == LONG
    assert 650 < len(prompt_of(plain[-1], tokenizer)) + plain[-1].limit <= 700
    tokenizer.chat_template = "{{ tools | tojson }}" + TEMPLATE
    assert [own.kind for own in questions_for(tokenizer, True, 40, 0, 700)][-1] == TOOL_CALL
    tokenizer.chat_template = None
    assert {own.kind for own in questions_for(tokenizer, True, 40, 0, 700)} == {"text"}


class Scripted(Runner):
    name = "a script"

    def __init__(self, template=TEMPLATE, recalls=True):
        self._template, self._recalls = template, recalls

    def templates(self):
        return [TEMPLATE, self._template]

    def logits(self, tokens):
        raise AssertionError("no logits are asked for")

    def ends_on(self, token):
        return token == END

    def answer(self, questions):
        return [Reply(NEEDLE * self._recalls if own.kind == LONG else own.key, True) for own in questions]


@pytest.mark.parametrize(
    ("template", "faults", "warnings"),
    [
        (f"{{# the same #}}{TEMPLATE}", 0, 0),
        (TEMPLATE.replace("{{ bos_token }}", "<|turn|>system\nBe kind.<|end|>"), 0, 1),
        (TEMPLATE.replace("<|end|>", ""), 1, 0),
        (TEMPLATE.replace("assistant", "user"), 1, 0),
        (TEMPLATE.replace("{{ m['role'] }}", "user"), 1, 0),
        (TEMPLATE.replace("endfor", "end"), 1, 0),
        (None, 1, 0),
    ],
)
def test_a_template_is_judged_by_what_it_writes(tiny, template, faults, warnings):
    questions = questions_for(tokenizer := load_tokenizer(tiny), True, 40, 0, 256)
    found = behaviour.examine(Scripted(template), questions, Scripted().answer(questions), tokenizer, END)
    assert (len(found.faults), len(found.warnings)) == (faults, warnings)


@pytest.mark.parametrize(("recalls", "grade"), [(True, "near-lossless"), (False, "broken")])
def test_a_build_that_is_only_wrong_on_a_long_prompt(tmp_path, monkeypatch, recalls, grade):
    monkeypatch.setattr(SourceSide, "is_trained", True)
    monkeypatch.setattr(SourceSide, "replies", lambda _, questions: Scripted().answer(questions))
    build = Build(make_model(tmp_path / "m", max_position_embeddings=1024), RTN)
    stage = build.stage("verify")
    judging = Judging(target_of(stage.inputs["target"]), stage.model(), stage.texts, stage.inputs, is_ours=True)
    judging.score(0, judging.reference.logits(0))
    judging.examine(Scripted(recalls=recalls))
    verdict = judging.verdict(Outcome("", [], {}), build.folder)
    assert (verdict["kl"], verdict["grade"], verdict["passed"]) == (0, grade, recalls)


@pytest.mark.parametrize("target", ["openvino", "gguf", "compressed_tensors", "vllm"])
def test_each_runtime_takes_every_kind_of_question(tmp_path, monkeypatch, target):
    monkeypatch.setattr(SourceSide, "is_trained", True)
    source = make_model(tmp_path / "m", **WIDE, max_position_embeddings=512)
    tools = "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}\n{% endfor %}"
    (source / "chat_template.jinja").write_text(tools + TEMPLATE)
    verdict = Build(
        source, f"target={target}", "quant=int8", "quant.symmetric=true", RTN, "verify.answer_tokens=8"
    ).verify()
    answers = verdict["behaviour"]["answers"]
    assert [own["kind"] for own in answers] == ["text", *["chat"] * 8, TOOL_CALL, LONG] and verdict["passed"]
    assert all(own["build"] or own["build_stopped"] for own in answers) and "WARNING" not in str(verdict["notes"])


def test_random_weights_are_judged_by_their_limit_alone(tiny):
    words = ("target=compressed_tensors", "quant=int2_asym", RTN)
    usual, tight = Build(tiny, *words).verify(), Build(tiny, *words, "verify.max_kl=1").verify()
    assert not usual["source_is_trained"] and usual["behaviour"]["judged"] == 0 and usual["kl"] > 1
    assert (usual["grade"], usual["passed"], tight["grade"], tight["passed"]) == ("degraded", True, "broken", False)
    past = Build(tiny, "quant=int8", "verify.max_kl=1e-9").verify()
    assert (past["grade"], past["passed"]) == ("near-lossless", False)


def test_no_limit_accepts_a_reference_that_is_not_finite(model):
    edit_tensors(model, lambda tensors: tensors["model.norm.weight"].fill_(3e38))
    verdict = Build(model, "quant=int8", "verify.max_kl=1e9").verify()
    assert (verdict["grade"], verdict["passed"], verdict["kl"]) == ("broken", False, None)


def test_a_real_model_at_three_and_four_bits(smollm2):
    words = ["model=smollm2_135m", RTN, "target=compressed_tensors", "until=verify", "verify.samples=1"]
    words += ["verify.answer_tokens=16"]
    done = qpipe("-m", *words, "quant=int3_sym,int4_sym", "output=out", status=3)
    broken, degraded = (report_of(f"out/smollm2_135m-{own}-compressed_tensors") for own in ("int3_sym", "int4_sym"))
    assert [own["verify"]["grade"] for own in (broken, degraded)] == ["broken", "degraded"]
    assert degraded["verify"]["passed"] and "WARNING: the build is degraded" in done.stdout
    assert "no build is recommended" in done.stdout and "progress: " in done.stderr
    answers = {own["prompt"]: own for own in degraded["verify"]["behaviour"]["answers"]}
    asked, long = answers["What is the capital of Japan?"], list(answers.values())[-1]
    assert (asked["source"], asked["source_stopped"], long["source"]) == (
        "The capital of Japan is Tokyo.",
        True,
        NEEDLE,
    )
