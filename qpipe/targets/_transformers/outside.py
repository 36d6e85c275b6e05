"""The other tools' loaders that verify uses when they are installed."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from qpipe.arch.spec import ModelSpec
from qpipe.config.schema import STAGES, Settings
from qpipe.errors import Findings
from qpipe.support.gpu import Gpu, find_gpu

WIDENED_UP_TO = 2e9  # weights: a loader that widens a larger model is run in 16 bits
# transformers' initialisation of these classes reads each layer's `weight`, so it fails on packed layers.
NEED_WEIGHTS = ("gpt2", "gpt_bigcode", "falcon")


@dataclass(frozen=True)
class Form:
    symmetric: bool
    packed: bool  # the layers have no tensor named `weight`


@dataclass(frozen=True)
class Loader:
    packages: tuple[str, ...]
    extra: str  # qpipe's, that installs them
    obstacle: Callable[[ModelSpec, Form], str | None]  # what it cannot load
    in_float32: bool  # whether it computes in that on a CPU; else it does in bfloat16

    @property
    def versions(self) -> str | None:
        """None unless it is installed."""
        try:
            return " and ".join(f"{name} {version(name)}" for name in self.packages)
        except PackageNotFoundError:
            return None

    def _is_direct(self, spec: ModelSpec) -> bool:
        """GPTQModel's own loader takes what transformers cannot."""
        return spec.transformers_type in NEED_WEIGHTS and self.packages[0] == "gptqmodel"

    def name(self, spec: ModelSpec) -> str:
        return f"gptqmodel {version('gptqmodel')}" if self._is_direct(spec) else f"transformers with {self.versions}"

    def programs(self) -> str:
        return f"{self.versions}; {find_gpu()}"

    def why_unused(self, spec: ModelSpec, form: Form) -> str | None:
        if what := self.obstacle(spec, form):
            return f"transformers with {self.packages[0]} cannot load {what}"
        return None if self.versions else f"{self.packages[0]} is not installed (qpipe's extra `{self.extra}` has it)"

    def note(self, spec: ModelSpec, settings: Settings, findings: Findings) -> None:
        form = Form(settings.quant.symmetric, not (settings.quant.fp8 or settings.quant.activation_bits))
        reason = self.why_unused(spec, form)
        if self.obstacle(spec, form):
            findings.note(
                f"WARNING: {reason}. The build is laid out for vLLM, and verified in qpipe's own runtime only."
            )
        elif reason and "verify" in (settings.stages or STAGES):
            findings.note(f"verify runs the build in qpipe's own runtime only: {reason}.")
        elif self._is_direct(spec):
            findings.note(
                "transformers cannot load this family's quantized layers: use GPTQModel.load or from_quantized."
            )

    def load(self, spec: ModelSpec, build: Path, device: str, dtype: Any) -> Any:
        if self._is_direct(spec):
            from gptqmodel import GPTQModel

            return GPTQModel.load(str(build), device=device, dtype=dtype).model.eval()
        from transformers import AutoModelForCausalLM

        model, found = AutoModelForCausalLM.from_pretrained(
            build, dtype=dtype, device_map={"": device}, use_kernels=False, output_loading_info=True
        )
        if absent := sorted(found["missing_keys"]):  # it fills those at random
            raise RuntimeError(f"it finds no {absent[0]}")
        return model.eval()


def torch_device(asked: str) -> str:
    return "cuda" if asked == "gpu" and isinstance(find_gpu(), Gpu) else "cpu"
