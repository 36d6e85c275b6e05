"""The other tools' loaders that verify uses when they are installed."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from qpipe.config.schema import STAGES, Settings
from qpipe.errors import Findings
from qpipe.formats import Format, Fp4Format, IntegerFormat
from qpipe.model import survey
from qpipe.model.info import ModelInfo
from qpipe.support.gpu import Gpu, find_gpu

WIDENED_UP_TO = 2e9  # weights: a loader that widens a larger model is run in 16 bits
DEQUANTIZED = "transformers loads this family only with CompressedTensorsConfig(dequantize=True)."


@dataclass(frozen=True)
class Form:
    """Of a build."""

    symmetric: bool
    packed: bool  # the layers have no tensor named `weight`
    is_w8a8: bool = False
    has_experts: bool = False  # quantized ones
    has_float_experts: bool = False
    is_mixed: bool = False  # of several formats
    is_fp8: bool = False
    is_fp4: bool = False  # compressed-tensors widens it to bfloat16, whatever the model's type
    is_nvfp4: bool = False
    has_odd_outputs: bool = False  # a quantized layer's are no multiple of 16


def form_of(info: ModelInfo, formats: dict[str, Format], is_w8a8: bool, has_budget: bool = False) -> Form:
    integers = [fmt for fmt in formats.values() if isinstance(fmt, IntegerFormat)]
    is_w8a8 |= any(fmt.rounds_inputs for fmt in integers)
    is_fp4 = any(isinstance(fmt, Fp4Format) for fmt in formats.values())
    experts = {own.name in formats for own in info.linears if own.expert is not None}
    return Form(
        symmetric=all(fmt.symmetric for fmt in integers),
        packed=is_fp4 or (bool(integers) and not is_w8a8),
        is_w8a8=is_w8a8,
        has_experts=True in experts,
        has_float_experts=False in experts,
        is_mixed=has_budget or len(set(formats.values())) > 1,
        is_fp8=bool(formats) and not (integers or is_fp4),
        is_fp4=is_fp4,
        is_nvfp4=any(isinstance(fmt, Fp4Format) and fmt.has_global_scale for fmt in formats.values()),
        has_odd_outputs=any(own.shape[0] % 16 for own in info.linears if own.name in formats),
    )


def needs_gptqmodel_load(info: ModelInfo) -> bool:
    """GPTQModel's own loader takes the mapped families that transformers cannot load packed."""
    return info.spec is not None and survey.READS_WEIGHTS in info.traits


def gptqmodel_obstacle(failing: tuple[str, ...], info: ModelInfo, form: Form) -> str | None:
    """`failing` are the types that it fails on for reasons that no survey shows."""
    gaps = {
        "this family in this format": info.family in failing,
        "quantized experts": info.num_experts > 0,
        "this family's packed layers": survey.READS_WEIGHTS in info.traits and not needs_gptqmodel_load(info),
        "layers that it joins or splits": survey.CONVERTS_LAYERS in info.traits,
        "layers whose outputs are no multiple of 16, on a CPU": form.has_odd_outputs,
    }
    return next((what for what, holds in gaps.items() if holds), None)


@dataclass(frozen=True)
class Loader:
    packages: tuple[str, ...]
    extra: str  # qpipe's, that installs them
    obstacle: Callable[[ModelInfo, Form], str | None]  # what it cannot load
    in_float32: bool  # whether it computes in that on a CPU; else it does in bfloat16

    @property
    def versions(self) -> str | None:
        """None unless it is installed."""
        try:
            return " and ".join(f"{name} {version(name)}" for name in self.packages)
        except PackageNotFoundError:
            return None

    def is_direct(self, info: ModelInfo) -> bool:
        return needs_gptqmodel_load(info) and self.packages[0] == "gptqmodel"

    def dequantizes(self, info: ModelInfo, form: Form) -> bool:
        """Widened as it loads, a family whose initialisation reads its layers' weights finds them."""
        return survey.READS_WEIGHTS in info.traits and form.packed and self.packages[0] == "compressed-tensors"

    def name(self, info: ModelInfo) -> str:
        return f"gptqmodel {version('gptqmodel')}" if self.is_direct(info) else f"transformers with {self.versions}"

    def programs(self) -> str:
        return f"{self.versions}; {find_gpu()}"

    def why_unused(self, info: ModelInfo, form: Form) -> str | None:
        if what := self.obstacle(info, form):
            return f"transformers with {self.packages[0]} cannot load {what}"
        return None if self.versions else f"{self.packages[0]} is not installed (qpipe's extra `{self.extra}` has it)"

    def note(self, info: ModelInfo, formats: dict[str, Format], settings: Settings, findings: Findings) -> None:
        form = form_of(info, formats, bool(settings.quant.activation_bits), settings.quant.has_budget)
        reason = self.why_unused(info, form)
        if self.obstacle(info, form):
            findings.note(
                f"WARNING: {reason}. The build is verified in qpipe's own runtime only. "
                "transformers may leave those layers unfilled with no error: load it with qpipe.from_quantized."
            )
        elif reason and "verify" in (settings.stages or STAGES):
            findings.note(f"verify runs the build in qpipe's own runtime only: {reason}.")
        elif self.is_direct(info):
            findings.note(
                "transformers cannot load this family's quantized layers: use GPTQModel.load or from_quantized."
            )
        elif self.dequantizes(info, form):
            findings.note(DEQUANTIZED)

    def load(self, info: ModelInfo, form: Form, build: Path, device: str, dtype: Any) -> Any:
        if self.is_direct(info):
            from gptqmodel import GPTQModel

            return GPTQModel.load(str(build), device=device, dtype=dtype).model.eval()
        from transformers import AutoConfig

        from qpipe.model.classes import auto_class

        trusted = survey.OWN_CODE in info.traits
        config = AutoConfig.from_pretrained(build, trust_remote_code=trusted)
        if self.dequantizes(info, form):
            config.quantization_config["dequantize"] = True
        model, found = auto_class(config, trusted).from_pretrained(
            build,
            config=config,
            dtype=dtype,
            device_map={"": device},
            use_kernels=False,
            output_loading_info=True,
            trust_remote_code=trusted,
        )
        if absent := sorted(found["missing_keys"]):  # it fills those at random
            raise RuntimeError(f"it finds no {absent[0]}")
        return model.eval()


def torch_device(asked: str) -> str:
    return "cuda" if asked == "gpu" and isinstance(find_gpu(), Gpu) else "cpu"
