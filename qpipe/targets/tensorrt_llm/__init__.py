"""Checkpoints for TensorRT-LLM: the unified one in transformers' layout, and the classic one with a file a rank."""

from collections.abc import Callable
from pathlib import Path

from qpipe.config.schema import BenchmarkSettings
from qpipe.errors import Findings
from qpipe.evaluate.questions import SAMPLE_PROMPT
from qpipe.formats import Format, IntegerFormat
from qpipe.model.info import ModelInfo
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets._transformers.runtimes import OWN, TRANSFORMERS, VLLM, in_vllm_by_type
from qpipe.targets._transformers.target import TransformersLayout, TransformersTarget
from qpipe.targets.base import Loading, Request, Usage
from qpipe.targets.tensorrt_llm import accepts, engine
from qpipe.targets.tensorrt_llm.classes import ONLY_IN_VLLM
from qpipe.targets.trial import Outcome, Trial

_NAME = "TensorRT-LLM"


class TensorRtLayout(TransformersLayout):
    runs_class = False

    def nbytes(self, fmt: Format, shape: tuple[int, ...]) -> int:
        """Scales are float32."""
        if isinstance(fmt, IntegerFormat):
            return fmt.nbytes(shape) + 2 * shape[0] * fmt.groups(shape[1])
        return fmt.nbytes(shape) + (2 * shape[0] if fmt.input_rounding == "token" else 4)


class TensorRtLlm(TransformersTarget):
    layout = TensorRtLayout()
    layout_name = "tensorrt_llm"
    keys = ("layout", "tp", "pp")

    @property
    def _options(self) -> Json:
        return {key: getattr(self.settings, key) for key in self.keys} | {"kv_cache": self.kv_cache}

    def check_model(self, info: ModelInfo, findings: Findings) -> None:
        accepts.check_model(info.mapped, findings)

    def check(self, request: Request, findings: Findings) -> None:
        accepts.check_recipe(request.settings.quant, self.settings.device, findings)
        if request.settings.verify.tasks and self.settings.layout == "classic":
            cause = "verify.tasks cannot apply: only TensorRT-LLM loads the classic layout, and it gives no scores."
            findings.refuse(
                cause, "remove verify.tasks, or run them with target.layout=unified, which has the same weights."
            )
        if request.info and request.formats is not None:
            accepts.check_formats(request.info, request.formats, request.settings, findings)

    def runtimes(self, request: Request) -> dict[str, Loading]:
        quant, info, formats = request.settings.quant, request.info, request.formats
        assert info and formats is not None
        read = Loading(True, "by its source code; no build has run in it")
        if self.settings.layout == "classic":
            others = dict.fromkeys(
                (VLLM, TRANSFORMERS, OWN), Loading(False, "the classic layout is TensorRT-LLM's own")
            )
            return {_NAME: read, **others}
        is_taken = (quant.fp8 or quant.fp4 == "nvfp4") and quant.kv_cache != "int8"
        is_taken &= not (quant.fp8 and quant.dynamic and info.num_experts)
        refused = Loading(False, "of this layout it takes NVFP4 and FP8 only, and FP8 experts with a scale a tensor")
        return {
            _NAME: Loading(False, "it has no class for this model") if info.class_type in ONLY_IN_VLLM else read,
            VLLM: in_vllm_by_type(self.layout_name, info) if is_taken else refused,
            TRANSFORMERS: Loading(False, "it has no loader for this layout"),
            OWN: Loading(True),
        }

    def identity(self, stage: str) -> Json:
        """The unified layout is the same for any number of ranks."""
        found = super().identity(stage)
        found["settings"] |= {"tp": 1, "pp": 1} if (stage, self.settings.layout) == ("export", "unified") else {}
        return found

    def programs(self) -> str:
        return engine.programs()

    def export(self, model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
        from qpipe.targets.tensorrt_llm import classic, unified

        (classic if self.settings.layout == "classic" else unified).write_build(model, folder, self._options, saved)

    def verify(self, trial: Trial) -> Outcome:
        from qpipe.targets.tensorrt_llm.verification import verify_build

        return verify_build(trial, self._options)

    def benchmark(self, build: Path, settings: BenchmarkSettings, threads: int, trusted: bool = False) -> Json:
        return engine.time_build(build, settings, threads, self._options)

    @classmethod
    def usage(cls, repository: str, files: list[str], report: Json) -> Usage:
        own = report["settings"]["target"]
        if own["layout"] == "classic":
            code = f"hf download {repository} --local-dir checkpoint\n"
            return Usage("tensorrt", "sh", code + "trtllm-build --checkpoint_dir checkpoint --output_dir engine")
        code = f"""\
from tensorrt_llm import LLM

llm = LLM("{repository}", tensor_parallel_size={own["tp"]:d}, pipeline_parallel_size={own["pp"]:d})
print(llm.generate("{SAMPLE_PROMPT}").outputs[0].text)"""
        return Usage("tensorrt", "python", code)


TARGET = TensorRtLlm
