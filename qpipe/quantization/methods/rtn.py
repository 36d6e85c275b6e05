"""Round to nearest. It needs no data."""

from qpipe.arch.spec import ModelSpec
from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings
from qpipe.quantization.methods import Cost, Needs, Task
from qpipe.quantization.store import Part
from qpipe.support.files import Json
from qpipe.support.progress import track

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
        1 + passes * spec.parameters * (3e-8 / threads if quant.block else 5e-9 / min(threads, 4)),
        0.2e9 + largest * (quant.bits or 0) / 4,
    )


def run(task: Task) -> None:
    from qpipe.arch.finite import not_finite, require_finite
    from qpipe.quantization.allocation import apply_ratio
    from qpipe.quantization.blocks.rounding import round_to_blocks
    from qpipe.quantization.importance import without_data
    from qpipe.quantization.rounding import round_to_nearest

    grids = apply_ratio(task.model, task.grids, task.options["ratio"], task.threads)
    left = [(name, modules) for name, modules in task.model.spec.parts().items() if not task.parts.has(name)]
    for name, modules in track(left, "quantize"):
        part = Part()
        for module in (module for module in modules if module.name in grids):
            rows, grid = task.model.rows(module.weight), grids[module.name]
            if grid.block:
                rounded = round_to_blocks(rows, grid, task.threads, without_data(task.model, module))
            else:
                rounded = round_to_nearest(rows, grid, task.threads)
            if not rounded.is_finite:
                raise not_finite([module.weight])
            part.add(module, rounded.weight, rounded.error)
        seen = {module.weight for module in modules if module.name in grids}
        require_finite(task.model, task.threads, [key for item in modules for key in item.tensors if key not in seen])
        task.parts.save(name, part)
