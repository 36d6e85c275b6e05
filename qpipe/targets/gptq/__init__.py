"""GPTQ checkpoints."""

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
from qpipe.targets._transformers.outside import NEED_WEIGHTS, Form, Loader


def _obstacle(spec: ModelSpec, form: Form) -> str | None:
    return "quantized experts" if spec.num_experts else None


LOADER = Loader(("gptqmodel", "optimum"), "gptq", _obstacle, in_float32=False)
programs = LOADER.programs
SETTINGS = ("gptq_v2",)


def options(settings: Settings) -> Json:  # type: ignore[no-redef]
    return {"gptq_v2": settings.target.gptq_v2}


def check(spec: ModelSpec | None, quant: QuantSettings, device: str, findings: Findings) -> None:
    check_device(device, accepts.DEVICES, findings)
    accepts.check_model(spec, findings)
    accepts.check_recipe(quant, "GPTQ", findings)
    accepts.refuse_mixing(quant, "GPTQ", findings)
    if quant.activation_bits or quant.has_ranges:
        findings.refuse(
            "GPTQ holds integer weights and nothing else.", "set target=compressed_tensors or tensorrt_llm."
        )


def check_grids(spec: ModelSpec, grids: dict[str, Grid], settings: Settings, findings: Findings) -> None:
    accepts.check_fused(spec, grids, settings.quant, findings)
    accepts.check_widths(spec, grids, (32, 32), "GPTQ", findings)
    accepts.note_marlin(spec, grids, True, findings)
    LOADER.note(spec, settings, findings)
    if not (settings.quant.symmetric or settings.target.gptq_v2 or spec.transformers_type in NEED_WEIGHTS):
        findings.note(
            "GPTQModel.load takes zero points from other tools only with target.gptq_v2=true; transformers takes both."
        )
    if any(grid.group_size in range(1, 16) for grid in grids.values()):
        findings.refuse("GPTQ's loaders take groups of 16 or more.", "set quant.group_size=32.")


def stored_size(grid: Grid, shape: tuple[int, ...]) -> int:  # type: ignore[no-redef]
    """Zero points are always stored, and so is the group of each input."""
    return Grid(grid.bits, False, grid.group_size).size(shape) + 4 * shape[1]


def export(model: QuantizedModel, folder: Path, options: Json, saved: Callable[[Path], None]) -> None:
    from qpipe.targets.gptq.writer import write_build

    write_build(model, folder, options["gptq_v2"], saved)


def verify(trial: Trial) -> Outcome:
    from qpipe.targets._transformers.verification import verify_build

    return verify_build(trial, LOADER)
