"""GGUF for llama.cpp."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import BenchmarkSettings
from qpipe.errors import Findings
from qpipe.evaluate.questions import SAMPLE_PROMPT
from qpipe.evaluate.runner import Runner
from qpipe.model.info import ModelInfo
from qpipe.model.source import SourceModel
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json, read_json
from qpipe.targets.base import Request, Target, Usage
from qpipe.targets.gguf import accepts, llama_cpp, naming
from qpipe.targets.gguf.layout import exact_context
from qpipe.targets.gguf.vision import PROJECTORS, projector_of
from qpipe.targets.gguf.vision.accepts import check_projector
from qpipe.targets.trial import Opening, Outcome, Trial


class Gguf(Target):
    layout = accepts.GgufLayout()
    libraries = ("gguf",)
    keys: ClassVar[tuple[str, ...]] = ("split_size", "save_imatrix", "float_vision")
    names_origin = rounds_activations = True
    methods: ClassVar = {"imatrix": f"{__name__}.imatrix_method"}

    def check_model(self, info: ModelInfo, findings: Findings) -> None:
        accepts.check_model(info, findings)

    def check(self, request: Request, findings: Findings) -> None:
        accepts.check_setup(request.settings, request.source, findings)
        accepts.check_recipe(request.settings.quant, self.settings.device, findings)
        if request.info and request.source and request.info.vision:
            is_float = self.settings.float_vision or not request.formats
            check_projector(request.info, request.source, is_float, findings)
        if request.info and request.formats is not None:
            accepts.check_formats(request.info, request.formats, request.settings, findings)

    def vision_size(self, info: ModelInfo, is_quantized: bool) -> int:
        with Findings().collect():  # `check_model` has given any cause
            return projector_of(info).nbytes(self.settings.float_vision or not is_quantized) if info.vision else 0
        return 0

    def identity(self, stage: str) -> Json:
        return super().identity(stage) | ({} if stage == "export" else {"programs": llama_cpp.programs()})

    def preflight(self, side_files: Path) -> None:
        from qpipe.targets.gguf.parity import try_tokenizer

        try_tokenizer(side_files)

    def preflight_vision(self, side_files: Path) -> None:
        from qpipe.checkpoint.processor import load_image_processor

        if PROJECTORS[read_json(side_files / "config.json")["model_type"]].runs_processor:
            load_image_processor(side_files)

    def export(self, model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
        from qpipe.targets.gguf.writer import write_build

        write_build(model, folder, self.settings, self.origin, saved)

    def files_of(self, build: Path) -> list[Path]:
        found, projectors = llama_cpp.files_of(build), list(build.glob("*mmproj*.gguf"))
        return found + projectors if found and len(projectors) == 1 else found

    def context(self, info: ModelInfo) -> int:
        return exact_context(info)

    def runnable(self, tokens: Array, tokenizer: Any, info: ModelInfo) -> Array:
        from qpipe.targets.gguf.verification import as_text_gives

        return as_text_gives(tokens, tokenizer, info)

    def open(self, opening: Opening) -> Runner:
        from qpipe.targets.gguf.runner import LlamaRunner

        return LlamaRunner(opening)

    def positions_fault(self, build: Path, source: SourceModel) -> str:
        from qpipe.targets.gguf.positions import file_difference

        return file_difference(build, source.info)

    def verify(self, trial: Trial) -> Outcome:
        from qpipe.targets.gguf.verification import verify_build

        return verify_build(trial)

    def benchmark(self, build: Path, settings: BenchmarkSettings, threads: int, trusted: bool = False) -> Json:
        from qpipe.targets.gguf.timing import time_build

        return time_build(build, settings, threads)

    @classmethod
    def usage(cls, repository: str, files: list[str], report: Json) -> Usage:
        first = min(own for own in files if own.endswith(".gguf") and not naming.BESIDE.search(own))
        lines = (
            ("hf", "download", repository, *files, "--local-dir", "."),
            ("llama-completion", "-m", first, "-no-cnv", "-n", "32", "-p", SAMPLE_PROMPT),
        )
        return Usage("gguf", "sh", "\n".join(map(shlex.join, lines)))

    @classmethod
    def published_names(cls, build: Path, report: Json, stem: str) -> tuple[str, dict[str, str]]:
        return naming.published_names(build, report, stem)


TARGET = Gguf
