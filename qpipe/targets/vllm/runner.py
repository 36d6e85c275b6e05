"""A build in vLLM. Each call is a job, in a process of its own."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from safetensors.torch import load_file

from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import TargetSettings
from qpipe.evaluate.runner import Likelihood, Pair, Question, Reply, Runner, reply_of
from qpipe.support.files import Json
from qpipe.targets.trial import Opening
from qpipe.targets.vllm import environment
from qpipe.targets.vllm.environment import Installation
from qpipe.targets.vllm.jobs import loading_job, running_job


def asking(vllm: Installation, questions: Sequence[Question]) -> Json:
    """The stand-ins have no penalties."""
    return {"questions": [asdict(own) | {"is_plain": own.is_plain or not vllm.device} for own in questions]}


def logits_in(job: Json, sample: int) -> Array:
    return load_file(Path(job["folder"], f"{sample}.safetensors"))["logits"].float().numpy()


class VllmRunner(Runner):
    """`found` is what a job that has had the questions already gave."""

    def __init__(self, opening: Opening, target: TargetSettings, vllm: Installation, found: Json | None = None) -> None:
        self.name, self._opening, self._target, self._vllm, self._found = str(vllm), opening, target, vllm, found

    def _run(self, asked: Json) -> tuple[Json, Json]:
        own = self._opening
        job = loading_job(own.build, Path(mkdtemp(dir=own.work)), self._target, own.context + 2, own.trusted)
        (found,) = environment.ask(self._vllm, [job := running_job(self._vllm, job) | asked], own.threads)
        if "error" in found:
            raise RuntimeError(found["error"])
        return job, found

    def templates(self) -> list[Any]:
        return [self._opening.own_tokenizer().chat_template]

    def ends_on(self, token: int) -> bool:
        return token in (self._found or self._run({})[1])["stops"]

    def logits(self, tokens: Array) -> Array:
        return logits_in(self._run({"samples": [tokens.tolist()]})[0], 0)

    def likelihoods(self, pairs: Sequence[Pair]) -> list[Likelihood]:
        return list(map(tuple, self._run({"pairs": pairs})[1]["likelihoods"]))

    def answer(self, questions: Sequence[Question]) -> list[Reply]:
        found = self._found or self._run(asking(self._vllm, questions))[1]
        return [
            Reply(error=own)
            if isinstance(own, str)
            else reply_of(own, asked.limit, found["stops"], self._opening.tokenizer)
            for asked, own in zip(questions, found["answers"], strict=True)
        ]
