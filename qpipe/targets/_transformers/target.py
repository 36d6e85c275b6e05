"""The part of `Target` that is the same for every format in transformers' layout."""

from pathlib import Path
from typing import ClassVar

from qpipe.checkpoint import mlx
from qpipe.config.schema import BenchmarkSettings, QuantSettings
from qpipe.errors import Findings
from qpipe.evaluate.questions import SAMPLE_PROMPT
from qpipe.evaluate.runner import Runner
from qpipe.model.info import ModelInfo
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets._transformers.accepts import experts_group
from qpipe.targets._transformers.outside import DEQUANTIZED, Loader, form_of
from qpipe.targets._transformers.runtimes import OWN, TRANSFORMERS, VLLM, in_transformers, in_vllm
from qpipe.targets.base import Layout, Loading, Request, Target, Usage
from qpipe.targets.trial import Opening, Outcome, Trial


class TransformersLayout(Layout):
    runs_class = float_ends = experts_alike = True

    def other_bytes(self, info: ModelInfo, side_files: list[Path]) -> int:
        """The side files; the headers, and the list of layers in the config."""
        layers = len(info.linears) + len(info.other_layers) + 8 * len(info.blocks)
        return sum(path.stat().st_size for path in side_files) + 6000 + 900 * layers

    def running_memory(self, info: ModelInfo, size: float) -> float:
        """The embedding and the head are widened to float32."""
        return 1.5 * size + 8 * info.embedding.count


class TransformersTarget(Target):
    libraries = ("torch", "transformers")
    loader: ClassVar[Loader]
    layout_name: ClassVar[str]  # in the record of what vLLM loads

    def check_model(self, info: ModelInfo, findings: Findings) -> None:
        if not info.class_type:
            cause = "this target's builds run as a class of transformers, and none computes this model."
            findings.refuse(cause, "use a release of the model in a native class.")

    def fitted(self, quant: QuantSettings, info: ModelInfo) -> QuantSettings:
        return experts_group(quant, info) if self.layout.groups_at_8_bits else quant

    def runtimes(self, request: Request) -> dict[str, Loading]:
        quant, info, formats = request.settings.quant, request.info, request.formats
        assert info and formats is not None
        is_w8a8 = bool(quant.activation_bits)
        return {
            VLLM: in_vllm(self.layout_name, info, formats, is_w8a8, self.settings.device),
            TRANSFORMERS: in_transformers(self.loader, info, form_of(info, formats, is_w8a8, quant.has_budget)),
            OWN: Loading(True),
            **({"SGLang": Loading(None, "no build has run in it")} if self.settings.name == "sglang" else {}),
        }

    def identity(self, stage: str) -> Json:
        return super().identity(stage) | ({} if stage == "export" else {"programs": self.programs()})

    def programs(self) -> str:
        return self.loader.programs()

    def preflight(self, side_files: Path) -> None:
        from qpipe.checkpoint.tokenizer import load_tokenizer

        load_tokenizer(side_files)

    def files_of(self, build: Path) -> list[Path]:
        """One runtime takes all of these formats, so whichever of their targets is asked first answers for them."""
        weights = any(map(any, map(build.glob, ("*.safetensors", "*.bin", "*.pt"))))
        is_own = (build / "config.json").is_file() and weights and not any(build.glob("*.xml"))
        is_own = is_own and not mlx.is_checkpoint(build)
        return [path for path in build.iterdir() if path.is_file()] if is_own else []

    def export_float(self, model: QuantizedModel, folder: Path) -> None:
        from qpipe.targets._transformers.writer import write_folder

        write_folder(model, folder, lambda *_: {}, {}, lambda _: None, [])

    def open(self, opening: Opening) -> Runner:
        from qpipe.evaluate.torch_runners import TorchRunner
        from qpipe.runtime.loading import from_quantized

        model = from_quantized(opening.build, dtype="float32", trust_remote_code=opening.trusted)
        return TorchRunner("qpipe's torch runtime", model, opening.own_tokenizer())

    def verify(self, trial: Trial) -> Outcome:
        from qpipe.targets._transformers.verification import verify_build

        return verify_build(trial, self.loader, self.kv_cache)

    def benchmark(self, build: Path, settings: BenchmarkSettings, threads: int, trusted: bool = False) -> Json:
        from qpipe.targets._transformers.timing import time_build

        return time_build(build, settings, self.settings.device, threads, trusted)

    @classmethod
    def usage(cls, repository: str, files: list[str], report: Json) -> Usage:
        """In transformers if verify has loaded the build there as it is, and else in qpipe's runtime."""
        is_plain = (report["verify"]["runtime"] or "").startswith("transformers") and DEQUANTIZED not in report["notes"]
        kind = "AutoModelForImageTextToText" if report["source"].get("vision_bytes") else "AutoModelForCausalLM"
        options = ', dtype="bfloat16"' * bool(report["settings"]["quant"].get("fp4"))
        options += ", trust_remote_code=True" * any(own.endswith(".py") for own in files)
        imports, call = (
            (f"from transformers import {kind}, AutoTokenizer", f"{kind}.from_pretrained")
            if is_plain
            else ("from qpipe import from_quantized\nfrom transformers import AutoTokenizer", "from_quantized")
        )
        code = f"""\
{imports}

model = {call}("{repository}", device_map="auto"{options})
tokenizer = AutoTokenizer.from_pretrained("{repository}")
prompt = tokenizer("{SAMPLE_PROMPT}", return_tensors="pt").input_ids.to(model.device)
print(tokenizer.decode(model.generate(prompt, max_new_tokens=32)[0]))"""
        return Usage("transformers", "python", code)
