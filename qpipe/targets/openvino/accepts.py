"""What OpenVINO can hold and run, by device."""

from dataclasses import asdict
from pathlib import Path

from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings
from qpipe.formats import PER_ROW, Format, IntegerFormat
from qpipe.model.info import ModelInfo
from qpipe.model.mixing import Mixing
from qpipe.support import machine
from qpipe.targets.base import ANY_TYPE, Layout, check_device, refuse_gpu_recipes
from qpipe.targets.openvino.vision import MARKERS, UNWRITTEN

DEVICES = ("cpu", "gpu", "npu")
SMALLEST_GROUP = 4  # the CPU plugin widens smaller groups to floats when it loads the model
_NPU_GROUPS = (128, PER_ROW)


def check_recipe(quant: QuantSettings, device: str, info: ModelInfo | None, findings: Findings) -> None:
    check_device(device, DEVICES, findings)
    refuse_gpu_recipes(quant, "OpenVINO", findings)
    if (
        info
        and info.num_experts
        and quant.method == "nncf"
        and (quant.activation_bits or any(asdict(quant.nncf).values()))
    ):
        findings.refuse("NNCF's calibrated algorithms cannot follow tokens through experts.", "remove quant.method.")
    if info and not info.spec and quant.method == "nncf":
        findings.refuse(f"quant.method=nncf needs a mapping, and {info.family} has none.", "remove quant.method.")
    if quant.fp4 and quant.method == "nncf":
        findings.refuse("quant.method=nncf is for integer recipes.", "remove quant.method.")
    if quant.fp4 and device == "npu":
        findings.refuse("OpenVINO documents no 4-bit floats on NPUs.", "use quant=int4_sym.")
    if quant.block:
        findings.refuse(f"quant={quant.name} has GGUF's block types.", "set target=gguf, or use quant=int4_sym.")
    size = quant.group_size
    if quant.bits == 4 and size and size > 0 and (size < SMALLEST_GROUP or size % 2):
        cause = f"OpenVINO keeps 4-bit weights packed only in even groups of {SMALLEST_GROUP} or more, not {size}."
        findings.refuse(cause, "set quant.group_size=32, or remove the setting.")
    if quant.activation_bits and not quant.reduce_range and machine.saturates_int8():
        findings.note(
            "this CPU has no VNNI, so 8-bit products can overflow and fail verification: set quant.reduce_range=true."
        )
    if device != "npu":
        return
    if quant.bits == 4 and not quant.symmetric:
        findings.refuse("OpenVINO's NPU plugin takes only symmetric 4-bit weights.", "use quant=int4_sym.")
    if quant.bits == 4 and quant.ratio != 1:
        findings.refuse("OpenVINO's NPU plugin needs every block at 4 bits.", "set quant.ratio=1.")
    if quant.has_budget:
        findings.refuse(
            "OpenVINO's NPU plugin needs every block alike.", "remove the budget, and set quant.group_size."
        )
    if quant.activation_bits:
        findings.refuse("OpenVINO GenAI documents no 8-bit activations on NPUs.", "use quant=int4_sym.")


def why_not_paged(mixing: Mixing) -> str:
    """Empty if GenAI's paged mode runs the model."""
    if mixing.caps_scores:
        return "cannot cap attention scores as this model does"
    if any(mask.chunk for mask in mixing.masks):
        return "has no chunked attention"
    if mixing.heads_differ:
        return "goes wrong where layers differ in their number of heads"
    return "" if mixing.masks else "needs a model with attention"


def check_model(info: ModelInfo, device: str, findings: Findings) -> None:
    mixing = info.mixing
    if mixing.unknown:
        cause = f"OpenVINO's graph cannot keep the state of {info.family}: the model {mixing.unknown}."
        findings.refuse(cause, "use a model of another type (docs/model-types.md).")
    elif reason := why_not_paged(mixing):
        findings.note(
            f"GenAI's paged mode {reason}: the build is exact, and runs in the SDPA mode only, with no SchedulerConfig."
        )
    elif mixing.scans:
        findings.note(
            "WARNING: GenAI's paged mode forgets the state of Mamba-2 layers unless prefix caching is on, as in a "
            "plain LLMPipeline. In a SchedulerConfig of your own, set enable_prefix_caching=True."
        )
    if info.spec and info.spec.positions == "alibi" and any(mixing.windows):
        findings.refuse("GenAI's paged mode cannot keep both ALiBi and a sliding window.", "see `qpipe list`.")
    if info.num_experts and device == "npu":
        findings.refuse("NPUs need static shapes, and an expert's number of tokens varies.", "set target.device=cpu.")
    if mixing.shares_keys and device == "npu":
        cause = f"GenAI's NPU pipeline does not load qpipe's graph of {info.family}, whose layers share their keys."
        findings.refuse(cause, "set target.device=cpu.")
    if mixing.is_recurrent and device == "npu":
        findings.refuse("qpipe writes recurrent layers for CPUs and GPUs only.", "set target.device=cpu.")


def note_groups(formats: dict[str, Format], device: str, findings: Findings) -> None:
    low = [fmt for fmt in formats.values() if isinstance(fmt, IntegerFormat) and fmt.bits == 4]
    if device == "npu" and not (low and all(fmt.group_size in _NPU_GROUPS for fmt in low)):
        findings.note(
            "OpenVINO documents NPUs only for int4_sym with quant.group_size=128 or -1; try this build there."
        )


class OpenVinoLayout(Layout):
    """A budget's groups end at 32, in which the CPU plugin rounds activations."""

    drops_old_keys = False

    surveyed_types = frozenset([ANY_TYPE])
    vision_types = frozenset(MARKERS)

    def why_no_vision(self, kind: str) -> str:
        if kind in UNWRITTEN:
            return super().why_no_vision(kind)
        return f"GenAI's VLMPipeline has no type {kind}. qpipe writes the vision part of {', '.join(sorted(MARKERS))}."

    def other_bytes(self, info: ModelInfo, side_files: list[Path]) -> int:
        """The side files; the converted tokenizer and detokenizer, at about 50 bytes a token; and the graph's XML."""
        graph = ((100_000 if info.spec else 400_000) + 30_000 * info.num_experts) * len(info.blocks)
        return sum(path.stat().st_size for path in side_files) + 500_000 + 90 * info.vocab_size + graph
