"""A model's scores in lm-evaluation-harness, document by document, and a build's against its source's."""

import json
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from lm_eval import utils
from lm_eval.api.metrics import mean
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import evaluate

from qpipe.evaluate.runner import Likelihood, Question, Runner
from qpipe.evaluate.scores import rounded
from qpipe.evaluate.task_files import Rows, seed
from qpipe.support.files import Json

_NEW_TOKENS = 256  # the harness's own default
_DRAWS, _SLOW_DRAWS = 2000, 200  # of the bootstrap: for a mean, and for such figures as BLEU


class _Model(TemplateLM):  # type: ignore[misc]
    """Texts are cut and split as the harness does it for transformers, with the source's tokenizer."""

    def __init__(self, runner: Runner, tokenizer: Any, context: int) -> None:
        super().__init__()
        self._runner, self.tokenizer, self._context = runner, tokenizer, context

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.tokenizer(string, add_special_tokens=add_special_tokens is not False, verbose=False).input_ids

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[Likelihood]:
        pairs = [
            (context[-max(1, self._context + 1 - len(own)) :], own[: self._context]) for _, context, own in requests
        ]
        found = iter(self._runner.likelihoods([pair for pair in pairs if pair[1]]))
        return [next(found) if continuation else (0.0, True) for _, continuation in pairs]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            list(utils.get_rolling_token_windows(self.tok_encode(own.args[0]), self.prefix_token_id, self._context, 1))
            for own in requests
        ]
        found = iter(self._runner.likelihoods([utils.make_disjoint_window(own) for text in windows for own in text]))
        return [sum(next(found)[0] for _ in text) for text in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        questions = [self._question(*own.args) for own in requests]
        texts = []
        for question, reply in zip(questions, self._runner.answer(questions), strict=True):
            if reply.error:
                raise RuntimeError(reply.error)
            texts.append(min((reply.text.partition(own)[0] for own in question.until), key=len, default=reply.text))
        return texts

    def _question(self, text: str, options: Json) -> Question:
        limit = min(options.get("max_gen_toks") or options.get("max_new_tokens") or _NEW_TOKENS, self._context // 2)
        tokens, room = self.tok_encode(text, False), self._context - limit - 2
        until = options.get("until") or []
        text = text if len(tokens) <= room else self.tokenizer.decode(tokens[-room:])
        stops = [own for own in ([until] if isinstance(until, str) else until) if own]
        return Question("task", limit, text, is_plain=True, until=stops)


def values_of(runner: Runner, tokenizer: Any, context: int, rows: Rows, limit: int | None) -> Json:
    """By row and by "metric,filter": each document's value. A group's tasks are pooled."""
    found: Json = {}
    for name, tasks in rows.items():
        seed(tasks)
        samples = evaluate(_Model(runner, tokenizer, context), {"tasks": tasks, "groups": {}}, limit, bootstrap_iters=0)
        for own in (own for task in tasks for own in samples["samples"][task]):
            for metric in own["metrics"]:
                found.setdefault(name, {}).setdefault(f"{metric},{own['filter']}", []).append(own[metric])
    return json.loads(json.dumps(found, default=lambda own: np.asarray(own).tolist()))


def compared(source: list[Any], build: list[Any], aggregate: Callable[[list[Any]], float], is_higher: bool) -> Json:
    """The interval is a paired bootstrap's: each draw takes the same documents from both."""

    def scores(chosen: list[int] | range) -> list[float]:
        return [float(aggregate([own[at] for at in chosen])) for own in (source, build)]

    def recovery(found: list[float]) -> float:
        below, above = found if is_higher else found[::-1]
        return above / below if below > 0 else math.nan

    every, draws = range(len(source)), random.Random(0)
    count = _DRAWS if aggregate is mean else _SLOW_DRAWS
    drawn = np.array([recovery(scores(draws.choices(every, k=len(every)))) for _ in range(count)])
    whole, drawn = scores(every), drawn[np.isfinite(drawn)]
    is_binary = all(type(own) is not list and own in (0, 1) for own in (*source, *build))
    return {
        "documents": len(source),
        "higher_is_better": is_higher,
        "source": rounded(whole[0]),
        "build": rounded(whole[1]),
        "recovery": rounded(recovery(whole)),
        "recovery_interval": list(map(rounded, np.quantile(drawn, (0.025, 0.975)))) if len(drawn) else None,
        "flips": rounded(np.not_equal(source, build).mean()) if is_binary else None,
    }


def results_of(rows: Rows, source: Json, build: Json) -> list[Json]:
    found = []
    for name, tasks in rows.items():
        for key, values in source[name].items():
            metric, _, kind = key.partition(",")
            task = next((own for own in tasks.values() if metric in own.aggregation()), None)
            aggregate = task.aggregation()[metric] if task else mean
            is_higher = not task or task.higher_is_better().get(metric) is not False
            label = {"task": name, "metric": metric if kind == "none" else f"{metric}, {kind}"}
            found.append(label | compared(values, build[name][key], aggregate, is_higher))
    return found
