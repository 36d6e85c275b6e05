"""One build against its source: its scores, its answers, its tasks, and the verdict that they make."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.checkpoint.turns import reply_end
from qpipe.errors import failure, one_line
from qpipe.evaluate import grades
from qpipe.evaluate.behaviour import Behaviour, examine
from qpipe.evaluate.questions import SAMPLE_PROMPT, questions_for
from qpipe.evaluate.reference import opened
from qpipe.evaluate.runner import Runner, prompt_of
from qpipe.evaluate.scores import Scores, rounded
from qpipe.evaluate.source_side import SourceSide
from qpipe.model.opening import has_own_class
from qpipe.model.source import SourceModel
from qpipe.solver.calibration.samples import cut_samples
from qpipe.support.code import code_hash
from qpipe.support.files import Json
from qpipe.targets.base import Target
from qpipe.targets.trial import Check, Opening, Outcome

_TASK_CONTEXT = 4096


class Judging:
    """`inputs` are the verify stage's. The build's side comes in through `score`, `examine` and `run_tasks`."""

    def __init__(
        self,
        target: Target,
        source: SourceModel,
        texts: Sequence[Path],
        inputs: Json,
        is_ours: bool,
        as_run: bool = False,
    ) -> None:
        """`is_ours`: qpipe made it, by its mapping. `as_run`: the samples become ones that the runtime can be given."""
        self.target, self.source, self._inputs = target, source, inputs
        self.tokenizer, info = load_tokenizer(source.side_files), source.info
        count, length, column = (inputs["text"][key] for key in ("windows", "length", "column"))
        self._samples = cut_samples(texts, self.tokenizer, count, length, column, info.vocab_size, with_kinds=True)
        self.tokens, self.notes = self._samples.tokens, [f"scoring: {own}" for own in self._samples.facts.pop("notes")]
        self.tokens = target.runnable(self.tokens, self.tokenizer, info) if as_run else self.tokens
        self._samples.facts.update(length=self.tokens.shape[1], tokens=self.tokens.size)
        self.side = side = SourceSide(source, self.tokenizer)
        with side.at_hand():
            self.reference = side.reference(self.tokens)
            asked = inputs["answer_tokens"], inputs["long_prompt"], target.context(info)
            self.questions = questions_for(self.tokenizer, side.is_trained, *asked)
            self._expected, self._cache_layers = side.replies(self.questions), side.cache_layers()
            self.mapping = side.mapping_check() if is_ours else None
        self.context = max(len(prompt_of(own, self.tokenizer)) + own.limit for own in self.questions)
        self.scores, self.behaviour, self._kinds = Scores(), Behaviour(), list[Array]()
        self._tasks: Json | None = None
        self.has_finite_references = True

    def check_reference(self, logits: Array) -> None:
        self.has_finite_references &= bool(np.isfinite(logits.max(1)).all())

    def score(self, index: int, logits: Array) -> None:
        assert self._samples.kinds is not None
        wanted = self.reference.logits(index)[: len(logits), : logits.shape[1]]  # some tools drop unused rows
        self.check_reference(wanted)
        self.scores.add(self.tokens[index, : len(logits)], wanted, logits)
        self._kinds.append(self._samples.kinds[index, : len(logits)])

    def examine(self, runner: Runner) -> None:
        end = reply_end(self.source.side_files, self.tokenizer)
        try:
            self.behaviour = examine(runner, self.questions, self._expected, self.tokenizer, end)
        except RuntimeError as error:
            self.behaviour = Behaviour(runner.name, faults=[f"{runner.name} gives no answers: {one_line(error)}"])

    def run_tasks(self, opening: Opening, files: Json) -> None:
        """`files` says where the tasks are."""
        from qpipe.evaluate.task_files import load_tasks
        from qpipe.evaluate.tasks import results_of, values_of

        asked = self._inputs["tasks"]
        rows, found = load_tasks(**files, limit=asked["limit"])
        if found["digest"] != asked["digest"]:
            raise failure("the files of verify.tasks changed during the run.", "run the same command again.")
        context = min(self.target.context(self.source.info), _TASK_CONTEXT)
        key = [asked["digest"], context, version("lm_eval"), code_hash("qpipe.evaluate.tasks")]
        with self.side.at_hand():
            expected = self.side.remembered(
                key, lambda: values_of(self.side.runner, self.tokenizer, context, rows, asked["limit"])
            )
        with closing(self.target.open(replace(opening, context=context))) as runner:
            try:
                results = results_of(rows, expected, values_of(runner, self.tokenizer, context, rows, asked["limit"]))
            except RuntimeError as error:
                self.behaviour.faults.append(f"{runner.name} cannot run the tasks: {one_line(error)}")
                return
        least = asked["min_recovery"]
        for own in results:
            has_enough = least is None or own["recovery"] is None or own["recovery"] >= least
            own["passed"] = has_enough and None not in (own["source"], own["build"])
        self._tasks = {"runtime": runner.name, "limit": asked["limit"], "min_recovery": least, "results": results}
        self._tasks["passed"] = all(own["passed"] for own in results)

    def _reference(self) -> Json:
        """What the scores are measured from."""
        label, is_checked = opened(self.source).label, has_own_class(self.source)
        if not is_checked:
            self.notes.append(
                f"the reference is unchecked: no class of transformers has this model's type, so {label} computes it."
            )
        quantized = self.source.described.quantized_as or None
        return {"code": label, "checked": is_checked, "quantized": quantized}

    def _by_kind(self) -> Json:
        kinds, kl = np.concatenate([np.array([], str), *self._kinds]), self.scores.by_position
        return {
            str(kind): {"kl": rounded(np.maximum(kl[kinds == kind].mean(), 0)), "tokens": int((kinds == kind).sum())}
            for kind in np.unique(kinds)
        }

    def _grade(self, figures: Json, limit: float) -> tuple[str, list[str]]:
        """Of a build that nothing is wrong with but its rounding. It adds the fault that only a grade can show."""
        if not self.side.is_trained:  # it has nothing to forget, so only its limit can call it broken
            kls = {key: figures[key] for key in ("kl", "other_kl")}
            grade, reasons = grades.grade_of(kls)
            is_within = max([kls["kl"], *kls["other_kl"].values()]) <= limit
            return grades.DEGRADED if grade == grades.BROKEN and is_within else grade, reasons
        grade, reasons = grades.grade_of(figures | {"behaviour": self.behaviour.summary(True)})
        if grade in grades.FIT_TO_SHIP and self.behaviour.lost_long_prompt:
            self.behaviour.faults.append(
                "it is close to the source on short texts, but loses the start of a long prompt, which the source "
                "recalls. Its positions are likely wrong."
            )
        return grade, reasons

    def verdict(self, outcome: Outcome, build: Path) -> Json:
        checks, faults, is_trained = list(outcome.checks), self.behaviour.faults, self.side.is_trained
        if not self.has_finite_references:
            checks.append(Check("reference", False, "the reference's own logits are not finite"))
        faults += filter(None, [self.target.positions_fault(build, self.source)])
        other_kl = {label: rounded(kl) for label, kl in outcome.other_kl.items()}
        figures = {**self.scores.summary(), **self.scores.spread(), "other_kl": other_kl}
        limit = self._inputs["max_kl" if is_trained else "untrained_max_kl"]
        is_faithful, is_finite = (
            all(own.passed for own in checks),
            self.scores.are_finite and None not in other_kl.values(),
        )
        grade, reasons = self._grade(figures, limit) if is_finite else (grades.BROKEN, ["its scores are not finite"])
        is_good = is_finite and max([self.scores.kl, *outcome.other_kl.values()]) <= limit
        is_good &= grade != grades.BROKEN or limit > grades.BROKEN_KL  # such a limit asks for a broken build
        if faults or not is_faithful:
            grade, reasons = grades.BROKEN, faults or ["the fidelity gate failed"]
        self.notes += [f"WARNING: {own}" for own in self.behaviour.warnings]
        answers = self.behaviour.answers
        return {
            "passed": is_faithful and is_good and not faults and (self._tasks or {}).get("passed", True),
            "grade": grade,
            "grade_reasons": reasons,
            "runtime": outcome.runtime,
            "emulated": outcome.emulated,
            "reference": self._reference(),
            "source_is_trained": is_trained,
            **figures,
            "kl_by_kind": self._by_kind(),
            "fidelity": {"passed": is_faithful, "checks": list(map(asdict, checks))},
            "quality": {"passed": is_good, "max_kl": limit, "worst_layers": []},
            "behaviour": self.behaviour.summary(is_trained),
            "tasks": self._tasks,
            "text": {**self._samples.facts, "files": self._inputs["text"]["files"]},
            "kv_cache_layers": self._cache_layers,
            **({"sample": {"prompt": SAMPLE_PROMPT, "text": answers[0]["build"]}} if answers else {}),
            **outcome.facts,
            "source_sample": {"prompt": SAMPLE_PROMPT, "text": self._expected[0].text},
            "notes": self.notes + outcome.notes,
        }
