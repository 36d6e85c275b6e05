"""OpenVINO IR for OpenVINO GenAI."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import BenchmarkSettings
from qpipe.errors import Findings
from qpipe.evaluate.questions import SAMPLE_PROMPT
from qpipe.evaluate.runner import Runner
from qpipe.model.info import ModelInfo
from qpipe.solver.store import QuantizedModel
from qpipe.support.environment import turn_off_telemetry
from qpipe.support.files import Json
from qpipe.targets.base import Request, Target, Usage
from qpipe.targets.openvino import accepts, vision
from qpipe.targets.trial import Opening, Outcome, Trial

turn_off_telemetry()

MODEL_FILE = "openvino_model.xml"
NOT_PAGED, SCAN = "not_paged", "selective_scan"  # names of nodes that decide how a build can be served
_NPU_PROMPT = 1024  # GenAI's default limit


def graph_file(build: Path) -> Path:
    """The language model's."""
    return whole if (whole := build / vision.file_of("language")).is_file() else build / MODEL_FILE


class OpenVino(Target):
    layout = accepts.OpenVinoLayout()
    libraries = ("openvino", "openvino-genai", "openvino-tokenizers")
    keys = ("float_vision",)
    methods: ClassVar = {"nncf": f"{__name__}.nncf_method"}

    def check_model(self, info: ModelInfo, findings: Findings) -> None:
        accepts.check_model(info, self.settings.device, findings)

    def check(self, request: Request, findings: Findings) -> None:
        accepts.check_recipe(request.settings.quant, self.settings.device, request.info, findings)
        if request.info and request.source and request.info.vision:
            is_float = self.settings.float_vision or not request.formats
            vision.check(request.info, request.source, self.settings.device, is_float, findings)
        if request.formats is not None:
            accepts.note_groups(request.formats, self.settings.device, findings)

    def vision_size(self, info: ModelInfo, is_quantized: bool) -> int:
        return vision.size(info, self.settings.float_vision or not is_quantized, is_quantized) if info.vision else 0

    def preflight(self, side_files: Path) -> None:
        from qpipe.targets.openvino.tokenizer import try_tokenizer

        try_tokenizer(side_files)

    def preflight_class(self, config: Json, code: Path | None) -> None:
        from qpipe.targets.openvino.glue import try_class

        try_class(config, code)

    def preflight_vision(self, side_files: Path) -> None:
        from qpipe.targets.openvino.vision.writer import try_graphs

        try_graphs(side_files)

    def export(self, model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
        from qpipe.targets.openvino.writer import write_build

        write_build(model, folder, self.settings.float_vision, saved)

    def files_of(self, build: Path) -> list[Path]:
        return [path for path in build.iterdir() if path.is_file()] if graph_file(build).is_file() else []

    def context(self, info: ModelInfo) -> int:
        return min(info.max_positions, _NPU_PROMPT) if self.settings.device == "npu" else info.max_positions

    def runnable(self, tokens: Array, tokenizer: Any, info: ModelInfo) -> Array:
        """They are scored on the CPU."""
        return tokens

    def open(self, opening: Opening) -> Runner:
        from qpipe.targets.openvino.runner import GenAiRunner

        return GenAiRunner(opening)

    def verify(self, trial: Trial) -> Outcome:
        from qpipe.targets.openvino.verification import verify_build

        return verify_build(trial, self.settings.float_vision)

    def benchmark(self, build: Path, settings: BenchmarkSettings, threads: int, trusted: bool = False) -> Json:
        from qpipe.targets.openvino.timing import time_build

        return time_build(build, settings, self.settings.device, threads)

    @classmethod
    def usage(cls, repository: str, files: list[str], report: Json) -> Usage:
        kind = "VLMPipeline" if vision.file_of("language") in files else "LLMPipeline"
        code = f"""\
import openvino_genai
from huggingface_hub import snapshot_download

folder = snapshot_download("{repository}")
pipeline = openvino_genai.{kind}(folder, {report["settings"]["target"]["device"].upper()!r})
print(pipeline.generate("{SAMPLE_PROMPT}", max_new_tokens=32))"""
        return Usage("openvino", "python", code)


TARGET = OpenVino
