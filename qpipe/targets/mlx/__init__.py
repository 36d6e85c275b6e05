"""Folders for mlx-lm, with MLX's affine grid."""

from collections.abc import Callable
from pathlib import Path

from qpipe.checkpoint.mlx import is_checkpoint
from qpipe.config.schema import BenchmarkSettings
from qpipe.errors import Findings
from qpipe.evaluate.questions import SAMPLE_PROMPT
from qpipe.evaluate.runner import Runner
from qpipe.model.info import ModelInfo
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets.base import Request, Target, Usage
from qpipe.targets.mlx import accepts
from qpipe.targets.trial import Opening, Outcome, Trial


class Mlx(Target):
    layout = accepts.MlxLayout()
    libraries = ("transformers",)

    def check_model(self, info: ModelInfo, findings: Findings) -> None:
        accepts.check_model(info, findings)

    def check(self, request: Request, findings: Findings) -> None:
        accepts.check_recipe(request.settings, findings)
        if request.info and request.formats is not None:
            accepts.check_formats(request.info, request.formats, findings)

    def identity(self, stage: str) -> Json:
        return super().identity(stage) | ({} if stage == "export" else {"programs": accepts.installed()})

    def preflight(self, side_files: Path) -> None:
        from qpipe.checkpoint.tokenizer import load_tokenizer

        load_tokenizer(side_files)

    def export(self, model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
        from qpipe.targets.mlx.writer import write_build

        write_build(model, folder, saved)

    def files_of(self, build: Path) -> list[Path]:
        return [path for path in build.iterdir() if path.is_file()] if is_checkpoint(build) else []

    def context(self, info: ModelInfo) -> int:
        return accepts.exact_context(info)

    def open(self, opening: Opening) -> Runner:
        if not accepts.installed():
            raise RuntimeError("mlx-lm is not installed (qpipe's extra `mlx` has it).")
        from qpipe.targets.mlx.running import MlxRunner, place

        return MlxRunner(opening, True, place())

    def verify(self, trial: Trial) -> Outcome:
        from qpipe.targets.mlx.verification import verify_build

        return verify_build(trial)

    def benchmark(self, build: Path, settings: BenchmarkSettings, threads: int, trusted: bool = False) -> Json:
        from qpipe.targets.mlx.running import time_build

        return time_build(build, settings, self.settings.device, threads)

    @classmethod
    def usage(cls, repository: str, files: list[str], report: Json) -> Usage:
        code = f"""\
from mlx_lm import generate, load

model, tokenizer = load("{repository}")
print(generate(model, tokenizer, "{SAMPLE_PROMPT}", max_tokens=32))"""
        return Usage("mlx", "python", code)


TARGET = Mlx
