"""A GGUF file and its Modelfile, for Ollama."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from qpipe.errors import Findings
from qpipe.model.info import ModelInfo
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets.base import Request, Usage
from qpipe.targets.gguf import Gguf
from qpipe.targets.ollama import accepts, server
from qpipe.targets.ollama.server import MODELFILE
from qpipe.targets.trial import Outcome, Trial


class Ollama(Gguf):
    layout = accepts.OllamaLayout()
    keys = ("save_imatrix",)

    def check_model(self, info: ModelInfo, findings: Findings) -> None:
        super().check_model(info, findings)
        accepts.check_model(info, findings)

    def check(self, request: Request, findings: Findings) -> None:
        super().check(request, findings)
        accepts.check_setup(request.settings, findings)

    def identity(self, stage: str) -> Json:
        return super().identity(stage) | ({"ollama": server.version()} if stage == "verify" else {})

    def preflight(self, side_files: Path) -> None:
        from qpipe.checkpoint.tokenizer import load_tokenizer
        from qpipe.targets.ollama.template import turns_of

        super().preflight(side_files)
        turns_of(load_tokenizer(side_files))

    def export(self, model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
        from qpipe.targets.ollama.modelfile import modelfile

        super().export(model, folder, saved)
        (folder / MODELFILE).write_bytes(modelfile(model.source.side_files).encode())

    def verify(self, trial: Trial) -> Outcome:
        from qpipe.targets.ollama.verification import with_ollama

        return with_ollama(super().verify(replace(trial, examine=lambda _: None)), trial)

    @classmethod
    def usage(cls, repository: str, files: list[str], report: Json) -> Usage:
        name, modelfile = repository.rpartition("/")[2].lower(), next(own for own in files if MODELFILE in own)
        lines = (
            ("hf", "download", repository, *files, "--local-dir", "."),
            ("ollama", "create", name, "-f", modelfile),
            ("ollama", "run", name, "What is the capital of France?"),
        )
        return Usage("gguf", "sh", "\n".join(map(shlex.join, lines)))


TARGET = Ollama
