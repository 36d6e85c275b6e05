"""Round to nearest. It needs no data."""

from functools import cache, partial

from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings
from qpipe.model.info import Linear, ModelInfo
from qpipe.solver.methods import Cost, Needs, Task
from qpipe.solver.store import Part
from qpipe.support.files import Json
from qpipe.support.progress import track

LIBRARIES = ("numba", "torch", "gguf")


def check(quant: QuantSettings, findings: Findings) -> None:
    if quant.activation_bits:
        cause = "quant.method=rtn uses no data, but 8-bit activations need measured ranges."
        findings.refuse(cause, "set quant.method=smoothquant, with quant.smoothing=false for plain rounding.")


def options(quant: QuantSettings) -> Json:
    return {"ratio": quant.ratio}


def needs(quant: QuantSettings) -> Needs:
    return "nothing"


def seconds_a_weight(quant: QuantSettings, threads: int) -> float:
    if not quant.block:
        return (1e-8 if quant.fp4 else 5e-9) / min(threads, 4)
    return (1.5e-8 if quant.block[0] == "q" else 4e-8 if quant.bits == 4 else 1.5e-7) / threads


def cost(info: ModelInfo, quant: QuantSettings, tokens: int, threads: int) -> Cost:
    passes = 0 if quant.bits is None else 1 if quant.ratio == 1 else 2
    largest = max(sum(own.count for own in part) for part in info.parts.values())
    return Cost(
        1 + passes * info.parameters * seconds_a_weight(quant, threads),
        0.2e9 + largest * (quant.bits or 0) / 4,
    )


def run(task: Task) -> None:
    from qpipe.model.finite import amax_of, not_finite, require_finite
    from qpipe.solver.allocation import apply_ratio
    from qpipe.solver.importance import without_data
    from qpipe.solver.kept import as_stored

    model, formats = task.model, apply_ratio(task.model, task.formats, task.options["ratio"], task.threads)
    own_amax = cache(partial(amax_of, model))

    def amax(linear: Linear) -> float:
        return max(own_amax(own.weight) for own in model.info.fused_with(linear) if own.name in formats)

    require_finite(
        model, task.threads, [name for name in model.tensor_map.used if name.removesuffix(".weight") not in formats]
    )
    for name, linears in track([own for own in model.info.parts.items() if not task.parts.has(own[0])], "quantize"):
        part = Part()
        for own in (own for own in linears if own.name in formats):
            if kept := as_stored(model, own, formats[own.name]):
                part.add(own, kept, 0)
                continue
            rows, importance = model.rows(own.weight), without_data(model, own)
            rounded = formats[own.name].round_to_nearest(rows, task.threads, importance, partial(amax, own))
            if not rounded.is_finite:
                raise not_finite([own.weight])
            part.add(own, rounded.weight, rounded.error)
        task.parts.save(name, part)
