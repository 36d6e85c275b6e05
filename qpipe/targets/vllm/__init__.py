"""compressed-tensors builds with a grid that suits vLLM's kernels on one device, verified in vLLM."""

from dataclasses import replace
from pathlib import Path

from qpipe.config.schema import BenchmarkSettings, QuantSettings
from qpipe.errors import Findings
from qpipe.evaluate.questions import SAMPLE_PROMPT
from qpipe.evaluate.runner import Runner
from qpipe.model.info import ModelInfo
from qpipe.support.files import Json
from qpipe.targets._transformers.runtimes import VLLM
from qpipe.targets._transformers.target import TransformersLayout
from qpipe.targets._transformers.vllm_kernels import largest_group
from qpipe.targets._transformers.vllm_types import vllm_types
from qpipe.targets.base import Loading, Request, Usage
from qpipe.targets.compressed_tensors import CompressedTensors
from qpipe.targets.trial import Opening, Outcome, Trial
from qpipe.targets.vllm import accepts, environment


class VllmLayout(TransformersLayout):
    groups_at_8_bits = True

    def listed_types(self) -> frozenset[str]:
        return frozenset(vllm_types().loads["compressed_tensors"])

    def running_memory(self, info: ModelInfo, size: float) -> float:
        """With vLLM's process, and the logits that it holds."""
        return super().running_memory(info, size) + 1.5e9


class Vllm(CompressedTensors):
    layout = VllmLayout()
    keys = ("tp",)

    def check_model(self, info: ModelInfo, findings: Findings) -> None:
        super().check_model(info, findings)
        accepts.check_model(info, findings)

    def fitted(self, quant: QuantSettings, info: ModelInfo) -> QuantSettings:
        """Groups do not cross from one rank to the next."""
        fitted = super().fitted(quant, info)
        has_groups = fitted.group_size or (quant.bits in (2, 3, 4) and not (quant.block or quant.fp4))
        is_open = has_groups and not quant.group_size and self.settings.tp > 1
        return replace(quant, group_size=largest_group(info, self.settings.tp)) if is_open else fitted

    def check(self, request: Request, findings: Findings) -> None:
        self.check_layout(request, findings)
        accepts.check_setup(request.settings, findings)
        if request.info and request.formats:
            accepts.check_formats(request.info, request, findings)

    def runtimes(self, request: Request) -> dict[str, Loading]:
        return super().runtimes(request) | {VLLM: accepts.loading(request)}

    def identity(self, stage: str) -> Json:
        """The files are the same for any number of ranks."""
        found = super().identity(stage)
        found["settings"] |= {"tp": 1} if stage == "export" else {}
        return found

    def programs(self) -> str:
        return f"{environment.find()}; {environment.driver_hash()}"

    def context(self, info: ModelInfo) -> int:
        """vLLM scores a text only as the prompt of a new token."""
        return min(info.max_positions - 2, accepts.exact_context(info))

    def open(self, opening: Opening) -> Runner:
        from qpipe.targets.vllm.runner import VllmRunner

        vllm = environment.find()
        return VllmRunner(opening, self.settings, vllm) if vllm and vllm.is_usable else super().open(opening)

    def verify(self, trial: Trial) -> Outcome:
        from qpipe.targets.vllm.verification import verify_build

        return verify_build(trial, self.settings, self.kv_cache)

    def benchmark(self, build: Path, settings: BenchmarkSettings, threads: int, trusted: bool = False) -> Json:
        from qpipe.targets.vllm.timing import time_build

        return time_build(build, settings, self.settings, threads, trusted)

    @classmethod
    def usage(cls, repository: str, files: list[str], report: Json) -> Usage:
        options = ", trust_remote_code=True" * any(own.endswith(".py") for own in files)
        code = f"""\
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM("{repository}"{options})
    (answer,) = llm.generate("{SAMPLE_PROMPT}", SamplingParams(temperature=0, max_tokens=32))
    print(answer.outputs[0].text)"""
        return Usage("vllm", "python", code)


TARGET = Vllm
