"""The checks and sizes that hold for every format in transformers' layout."""

from pathlib import Path

from qpipe.arch.spec import ModelSpec
from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings, some_of
from qpipe.quantization.grid import PER_ROW, Grid

DEVICES = ("gpu", "cpu")
MARLIN_GROUPS = (PER_ROW, 32, 64, 128)


def check_model(spec: ModelSpec | None, findings: Findings) -> None:
    if spec and not spec.transformers_type:
        cause = "this target's builds run as a class of transformers, and none computes this model."
        findings.refuse(cause, "set target=openvino or target=gguf, or use a release of the model in a native class.")


def check_recipe(quant: QuantSettings, target: str, findings: Findings) -> None:
    if quant.bits is None:
        findings.refuse(
            f"{target} is a format for quantized weights, and quant={quant.name} has none.", "use quant=int4_sym."
        )
    if quant.block:
        findings.refuse(f"quant={quant.name} has GGUF's block types.", "set target=gguf, or use quant=int4_sym.")
    if quant.all_layers:
        findings.refuse(f"{target} builds keep the embedding and the head float.", "remove quant.all_layers.")


def refuse_mixing(quant: QuantSettings, target: str, findings: Findings) -> None:
    if quant.ratio != 1 or quant.has_budget:
        cause = f"{target} builds have one precision, and quant.ratio or a budget mixes several."
        findings.refuse(cause, "remove that setting, or set target=compressed_tensors.")


def check_fused(spec: ModelSpec, grids: dict[str, Grid], quant: QuantSettings, findings: Findings) -> None:
    """vLLM and TensorRT-LLM join the layers that read one input, and all the experts of a block."""
    if quant.ignored and not grids:
        findings.refuse("quant.ignored leaves no layer to quantize.", "shorten the list.")
    sets = [
        [spec.block(index)[role].name for role in roles]
        for index in range(spec.num_layers)
        for step in spec.steps(index)
        for branch in step
        for roles in [[role for own in branch.experts for role in (*own.readers, own.writer)] or branch.readers]
    ]
    if apart := [name for names in sets if any(own in grids for own in names) for name in names if name not in grids]:
        cause = f"quant.ignored has {some_of(apart)}, but not the layers that runtimes fuse with it."
        findings.refuse(cause, "list all of a block's query, key and value, gate and up, or experts, or none of them.")


def check_widths(
    spec: ModelSpec, grids: dict[str, Grid], multiples: tuple[int, int], target: str, findings: Findings
) -> None:
    """`multiples` are of the outputs and the inputs."""
    modules = [own for own in spec.matrices() if own.name in grids]
    if unfit := [own.name for own in modules if own.shape[0] % multiples[0] or own.shape[1] % multiples[1]]:
        cause = f"{target} packs layers of {multiples[0]}n outputs and {multiples[1]}n inputs, unlike {some_of(unfit)}."
        findings.refuse(cause, "list them in quant.ignored, or set target=openvino.")


def note_marlin(spec: ModelSpec, grids: dict[str, Grid], needs_symmetry: bool, findings: Findings) -> None:
    modules, own = [module for module in spec.matrices() if module.name in grids], set(grids.values())
    unfit = [module.name for module in modules if module.shape[0] % 64 or module.shape[1] % 128]
    reasons = {
        "4 or 8 bits": any(grid.bits < 4 for grid in own),
        "symmetric weights": needs_symmetry and not all(grid.symmetric for grid in own),
        "groups of 32, 64 or 128": any(grid.group_size not in MARLIN_GROUPS for grid in own),
        f"64n outputs and 128n inputs, unlike {some_of(unfit, 1)}": bool(unfit),
    }
    if missed := [reason for reason, holds in reasons.items() if holds]:
        findings.note(f"vLLM's fast Marlin kernels need {'; '.join(missed)}.")


def other_bytes(spec: ModelSpec, side_files: list[Path]) -> int:
    """The side files; the headers, and the list of layers in the config."""
    return sum(path.stat().st_size for path in side_files) + 4000 + 900 * len(spec.modules())


def stored_size(grid: Grid, shape: tuple[int, ...]) -> int:
    return grid.size(shape)
