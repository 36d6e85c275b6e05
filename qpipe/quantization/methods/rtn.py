"""Round to nearest. It needs no data."""

from typing import TYPE_CHECKING

from qpipe.arch.spec import ModelSpec, Module
from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings
from qpipe.quantization.grid import scale_of
from qpipe.quantization.methods import Cost, Needs, Task
from qpipe.quantization.store import Part
from qpipe.support.files import Json
from qpipe.support.progress import track

if TYPE_CHECKING:
    from qpipe.quantization.rounding import Rounded

LIBRARIES = ("numba",)


def check(quant: QuantSettings, findings: Findings) -> None:
    if quant.activation_bits:
        cause = "quant.method=rtn uses no data, but 8-bit activations need measured ranges."
        findings.refuse(cause, "set quant.method=smoothquant, with quant.smoothing=false for plain rounding.")


def options(quant: QuantSettings) -> Json:
    return {"ratio": quant.ratio}


def needs(quant: QuantSettings) -> Needs:
    return "nothing"


def cost(spec: ModelSpec, quant: QuantSettings, tokens: int, threads: int) -> Cost:
    passes = 0 if quant.bits is None else 1 if quant.ratio == 1 else 2
    largest = max(spec.block_parameters, spec.vocab_size * spec.hidden_size)
    return Cost(
        1 + passes * spec.parameters * (1.5e-8 / threads if quant.block else 5e-9 / min(threads, 4)),
        0.2e9 + largest * (quant.bits or 0) / 4,
    )


def _round_fp8(task: Task, module: Module, peaks: dict[str, float]) -> "Rounded":
    """Runtimes fuse the layers that read one input, so those share a scale."""
    from qpipe.arch.finite import peak_of
    from qpipe.quantization.fp8 import round_to_fp8

    fused = [own for own in task.model.spec.fused_with(module) if own.name in task.grids]
    peaks |= {own.name: peak_of(task.model, own.weight) for own in fused if own.name not in peaks}
    return round_to_fp8(task.model.rows(module.weight), scale_of(peaks[own.name] for own in fused), task.threads)


def run(task: Task) -> None:
    from qpipe.arch.finite import not_finite, require_finite
    from qpipe.quantization.allocation import apply_ratio
    from qpipe.quantization.importance import without_data
    from qpipe.quantization.rounding import round_to_nearest

    grids = apply_ratio(task.model, task.grids, task.options["ratio"], task.threads)
    left = [(name, modules) for name, modules in task.model.spec.parts().items() if not task.parts.has(name)]
    for name, modules in track(left, "quantize"):
        part, peaks = Part(), dict[str, float]()
        for module in (module for module in modules if module.name in grids):
            rows, grid = task.model.rows(module.weight), grids[module.name]
            if grid.fp8:
                rounded = _round_fp8(task, module, peaks)
            else:
                rounded = round_to_nearest(rows, grid, task.threads, importance=without_data(task.model, module))
            if not rounded.is_finite:
                raise not_finite([module.weight])
            part.add(module, rounded.weight, rounded.error)
        seen = {module.weight for module in modules if module.name in grids}
        require_finite(task.model, task.threads, [key for item in modules for key in item.tensors if key not in seen])
        task.parts.save(name, part)
