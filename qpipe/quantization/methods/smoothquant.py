"""8-bit weights and static 8-bit activations, block by block, with SmoothQuant's strength chosen for each layer."""

import numpy as np

from qpipe.arch.model import FloatModel
from qpipe.arch.spec import ModelSpec, block_part
from qpipe.checkpoint.saving import read_facts
from qpipe.checkpoint.tensors import Array, map_file
from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings
from qpipe.quantization import smoothing
from qpipe.quantization.grid import Grid
from qpipe.quantization.methods import Cost, Needs, Task
from qpipe.quantization.smoothing import Inputs
from qpipe.quantization.store import Part
from qpipe.support.files import Json
from qpipe.support.progress import track

LIBRARIES = ("numba",)


def check(quant: QuantSettings, findings: Findings) -> None:
    if not quant.activation_bits:
        cause = f"quant.method=smoothquant is for 8-bit activations, which quant={quant.name} does not have."
        findings.refuse(cause, "use quant=w8a8_smoothquant, or quant.method=rtn.")


def options(quant: QuantSettings) -> Json:
    alphas = smoothing.ALPHAS if quant.smooth_alpha is None else [quant.smooth_alpha]
    return {"alphas": list(alphas) if quant.smoothing else [], "reduce_range": quant.reduce_range}


def needs(quant: QuantSettings) -> Needs:
    return "statistics"


def cost(spec: ModelSpec, quant: QuantSettings, tokens: int, threads: int) -> Cost:
    search = spec.num_layers * (6 * spec.hidden_size + spec.intermediate_size) * 2e-5
    return Cost(
        1 + search + spec.parameters * 6e-9, 0.2e9 + 7 * spec.block_parameters + spec.vocab_size * spec.hidden_size
    )


def run(task: Task) -> None:
    from qpipe.quantization.rounding import round_to_nearest

    spec = task.model.spec
    left = [(name, modules) for name, modules in spec.parts().items() if not task.parts.has(name)]
    blocks = {block_part(index): index for index in range(spec.num_layers)}
    for name, modules in track(left, "quantize"):
        statistics = task.calibration / f"{name}.safetensors"  # only blocks have them
        inputs = {key: Inputs(*rows) for key, rows in map_file(statistics).items()} if statistics.exists() else {}
        unreached = read_facts(statistics)["unreached"] if inputs else []
        tried = task.options["alphas"]
        changed, alphas = smooth(task.model, blocks[name], inputs, task.grids, tried) if inputs else ({}, {})
        part = Part()
        for module in (module for module in modules if module.name in task.grids):
            folded = changed.pop(module.weight, None)
            weight = task.model.rows(module.weight) if folded is None else folded
            narrow = task.options["reduce_range"] and module.name in inputs
            rounded = round_to_nearest(weight, task.grids[module.name], task.threads, narrow)
            if module.name not in inputs:
                part.add(module, rounded.weight, rounded.error)
                continue
            sample = smoothing.sample_rows(task.model.floats(module.weight) if folded is None else folded)
            facts: Json = {"alpha": alphas[module.name]} if module.name in alphas else {}
            facts |= {"met": ["unreached"]} if module.name in unreached else {}
            part.add(module, rounded.weight, smoothing.expected_error(sample, inputs[module.name]), **facts)
            part.tensors[f"{module.name}.input_range"] = inputs[module.name].level_range()
        part.tensors |= changed
        task.parts.save(name, part)


def smooth(
    model: FloatModel, index: int, inputs: dict[str, Inputs], grids: dict[str, Grid], alphas: list[float]
) -> tuple[dict[str, Array], dict[str, float]]:
    """The tensors that folding changes and each layer's alpha. `inputs` is updated to what the layers now see.

    A reader that stays float is scaled too: it reads the same divided channels.
    """
    by_role = model.spec.block(index)
    changed: dict[str, Array] = {}
    chosen: dict[str, float] = {}

    def tensor(name: str) -> Array:
        if name not in changed:
            changed[name] = model.floats(name)
        return changed[name]

    folds = []  # all are chosen before any is applied: a layer can be both a reader and a producer
    for role, reader_roles in model.spec.feeds(index).items():
        readers = [by_role[reader] for reader in reader_roles]
        quantized = [reader for reader in readers if reader.name in grids]
        if alphas and quantized:
            used, rows = np.unique(model.spec.producing_rows(by_role[role]), return_inverse=True)
            weights = [tensor(reader.weight) for reader in quantized]
            scales, alpha = smoothing.choose_scales(weights, inputs[readers[0].name], rows, alphas)
            folds.append(
                (by_role[role], readers, smoothing.every_row(scales, used, by_role[role].shape[0]), scales[rows])
            )
            chosen |= {reader.name: alpha for reader in quantized}
    for producer, readers, scales, spread in folds:
        for name, shape in producer.tensors.items():
            tensor(name)[...] /= scales.reshape(-1, *[1] * (len(shape) - 1))
        for reader in readers:
            tensor(reader.weight)[...] *= spread
            inputs[reader.name] = inputs[reader.name].divided(spread)
    return changed, chosen
