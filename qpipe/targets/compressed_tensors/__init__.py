"""compressed-tensors checkpoints: packed integer weights, W8A8 and FP8."""

from collections.abc import Callable
from pathlib import Path

from qpipe.arch.spec import ModelSpec
from qpipe.config.schema import QuantSettings, Settings
from qpipe.errors import Findings
from qpipe.quantization.grid import Grid
from qpipe.quantization.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets import Outcome, Trial, check_device
from qpipe.targets._transformers import accepts
from qpipe.targets._transformers.defaults import *  # noqa: F403
from qpipe.targets._transformers.outside import NEED_WEIGHTS, WIDENED_UP_TO, Form, Loader


def _obstacle(spec: ModelSpec, form: Form) -> str | None:
    if spec.num_experts and not form.symmetric:
        return "experts with zero points"
    if spec.transposed:
        return "quantized Conv1D layers, and may not say so"
    return "this family's packed layers" if form.packed and spec.transformers_type in NEED_WEIGHTS else None


LOADER = Loader(("compressed-tensors",), "compressed-tensors", _obstacle, in_float32=True)
programs = LOADER.programs


def check(spec: ModelSpec | None, quant: QuantSettings, device: str, findings: Findings) -> None:
    check_device(device, accepts.DEVICES, findings)
    accepts.check_model(spec, findings)
    accepts.check_recipe(quant, "compressed-tensors", findings)
    if quant.bits in (2, 3) and not quant.block:
        findings.refuse(f"vLLM runs compressed-tensors at 4 and 8 bits, not {quant.bits}.", "set target=gptq.")
    if quant.kv_cache:
        findings.refuse("qpipe writes scales for a KV cache only for target=tensorrt_llm.", "remove quant.kv_cache.")
    if quant.ratio != 1:
        findings.refuse(
            "quant.ratio can give layers that vLLM fuses different precisions.", "set quant.bits_per_weight."
        )
    if quant.activation_bits:
        findings.note("the runtime scales each token's activations by their own peak, so the build stores no ranges.")


def check_grids(spec: ModelSpec, grids: dict[str, Grid], settings: Settings, findings: Findings) -> None:
    accepts.check_fused(spec, grids, settings.quant, findings)
    if not (settings.quant.activation_bits or settings.quant.fp8):
        accepts.note_marlin(spec, grids, False, findings)
    LOADER.note(spec, settings, findings)


def running_memory(spec: ModelSpec, size: float) -> float:  # type: ignore[no-redef]
    """The outside loader widens the weights, to 16 bits where float32 would take too much."""
    widened = size + (4 if spec.parameters < WIDENED_UP_TO else 2) * spec.parameters
    return (
        1.5 * size + 8 * spec.vocab_size * spec.hidden_size if LOADER.why_unused(spec, Form(True, False)) else widened
    )


def export(model: QuantizedModel, folder: Path, options: Json, saved: Callable[[Path], None]) -> None:
    from qpipe.targets.compressed_tensors.writer import write_build

    write_build(model, folder, saved)


def verify(trial: Trial) -> Outcome:
    from qpipe.targets._transformers.verification import verify_build

    return verify_build(trial, LOADER)
