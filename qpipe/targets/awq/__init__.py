"""Checkpoints in AWQ's GEMM format, whatever the method that chose the codes."""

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
from qpipe.targets._transformers.outside import Form, Loader


def _obstacle(spec: ModelSpec, form: Form) -> str | None:
    return "quantized experts" if spec.num_experts else None


LOADER = Loader(("gptqmodel",), "awq", _obstacle, in_float32=False)
programs = LOADER.programs


def check(spec: ModelSpec | None, quant: QuantSettings, device: str, findings: Findings) -> None:
    check_device(device, accepts.DEVICES, findings)
    accepts.check_model(spec, findings)
    accepts.check_recipe(quant, "AWQ", findings)
    accepts.refuse_mixing(quant, "AWQ", findings)
    if quant.bits not in (4, None) or quant.kv_cache:
        findings.refuse("AWQ's format holds 4-bit weights and nothing else.", "use quant=int4_asym, or another target.")


def check_grids(spec: ModelSpec, grids: dict[str, Grid], settings: Settings, findings: Findings) -> None:
    accepts.check_fused(spec, grids, settings.quant, findings)
    accepts.check_widths(spec, grids, (8, 8), "AWQ", findings)
    accepts.note_marlin(spec, grids, False, findings)
    LOADER.note(spec, settings, findings)
    if any(grid.group_size in range(1, 16) for grid in grids.values()):
        findings.refuse("AWQ's loaders take groups of 16 or more.", "set quant.group_size=32.")


def stored_size(grid: Grid, shape: tuple[int, ...]) -> int:  # type: ignore[no-redef]
    """Zero points are always stored."""
    return Grid(grid.bits, False, grid.group_size).size(shape)


def export(model: QuantizedModel, folder: Path, options: Json, saved: Callable[[Path], None]) -> None:
    from qpipe.targets.awq.writer import write_build

    write_build(model, folder, saved)


def verify(trial: Trial) -> Outcome:
    from qpipe.targets._transformers.verification import verify_build

    return verify_build(trial, LOADER)
