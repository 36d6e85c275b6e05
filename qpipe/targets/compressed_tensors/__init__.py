"""compressed-tensors checkpoints: packed integer weights, W8A8, FP8 and FP4."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from qpipe.errors import Findings
from qpipe.model import survey
from qpipe.model.info import ModelInfo
from qpipe.solver.store import QuantizedModel
from qpipe.targets._transformers import accepts
from qpipe.targets._transformers.outside import WIDENED_UP_TO, Form, Loader
from qpipe.targets._transformers.target import TransformersLayout, TransformersTarget
from qpipe.targets.base import Layout, Request, check_device


def _obstacle(info: ModelInfo, form: Form) -> str | None:
    joins_experts = survey.UNSTACKS_EXPERTS not in info.traits
    joins_floats = survey.CONVERTS_FLOATS in info.traits or (joins_experts and form.has_float_experts)
    gaps = {
        "experts with zero points": joins_experts and form.has_experts and not form.symmetric,
        "experts in W8A8": joins_experts and form.has_experts and form.is_w8a8,
        "NVFP4 experts, whose global scale it drops": joins_experts and form.has_experts and form.is_nvfp4,
        "this family's experts one by one": bool(info.num_experts) and survey.STACKS_EXPERTS in info.traits,
        "the float tensors that it joins for this family": joins_floats and not form.is_fp8,
        "layers that it joins or splits": survey.CONVERTS_LAYERS in info.traits,
        "quantized Conv1D layers, and may not say so": any(own.transposed for own in info.linears),
        "this family's layers in several formats": form.packed
        and form.is_mixed
        and survey.READS_WEIGHTS in info.traits,
    }
    return next((what for what, holds in gaps.items() if holds), None)


_LOADER = Loader(("compressed-tensors",), "compressed-tensors", _obstacle, in_float32=True)


class CompressedTensorsLayout(TransformersLayout):
    groups_at_8_bits = True

    def running_memory(self, info: ModelInfo, size: float) -> float:
        """The outside loader widens the weights, to 16 bits where float32 would take too much."""
        if _LOADER.why_unused(info, Form(symmetric=True, packed=False)):
            return super().running_memory(info, size)
        return size + (4 if info.parameters < WIDENED_UP_TO else 2) * info.parameters


class CompressedTensors(TransformersTarget):
    layout: ClassVar[Layout] = CompressedTensorsLayout()
    layout_name = "compressed_tensors"
    loader = _LOADER

    def check(self, request: Request, findings: Findings) -> None:
        check_device(self.settings.device, accepts.DEVICES, findings)
        self.check_layout(request, findings)
        if request.info and request.formats is not None:
            self.loader.note(request.info, request.formats, request.settings, findings)

    def check_layout(self, request: Request, findings: Findings) -> None:
        """What holds on every device."""
        quant, info, formats = request.settings.quant, request.info, request.formats
        accepts.check_recipe(quant, "compressed-tensors", findings)
        if quant.kv_cache == "int8":
            findings.refuse("vLLM reads scales for an FP8 KV cache only.", "set quant.kv_cache=fp8.")
        if quant.kv_cache and info and not info.spec:
            cause = f"the KV cache is measured only in the families that `qpipe list` maps, and not in {info.family}."
            findings.refuse(cause, "remove quant.kv_cache; vLLM then takes scales of 1.")
        if quant.ratio != 1:
            cause = "quant.ratio can give layers that vLLM fuses different precisions."
            findings.refuse(cause, "set quant.bits_per_weight.")
        if quant.activation_bits:
            findings.note(
                "the runtime scales each token's activations by their own amax, so the build stores no ranges."
            )
        if info and formats is not None:
            accepts.check_fused(info, formats, quant, findings)

    def export(self, model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
        from qpipe.targets.compressed_tensors.writer import write_build

        write_build(model, folder, self.kv_cache, saved)


TARGET = CompressedTensors
