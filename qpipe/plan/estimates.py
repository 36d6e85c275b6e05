"""Size, time and memory from the shapes. The rates were measured on two cores of a server."""

from dataclasses import replace

from qpipe.arch.model import float_size
from qpipe.plan.types import Plan
from qpipe.quantization.grid import BACKUP
from qpipe.quantization.methods import Cost
from qpipe.support import machine

_HASHED_A_SECOND = 8e8  # bytes a thread
_WRITTEN_A_SECOND = 2.5e8  # written and hashed
_TORCH_MEMORY = 0.6e9


def quantized_size(plan: Plan) -> float:
    if plan.budget:
        return plan.budget.size
    total, ratio = 0.0, plan.settings.quant.ratio
    for module in plan.spec.matrices():
        if grid := plan.grids.get(module.name):
            share = ratio if grid.bits < 8 else 1
            total += share * plan.target.stored_size(grid, module.shape) + (1 - share) * BACKUP.size(module.shape)
    return total


def weights_size(plan: Plan) -> float:
    floats = [module for module in plan.spec.modules() if module.name not in plan.grids]
    return quantized_size(plan) + sum(
        float_size(plan.spec, plan.tensors, name) for module in floats for name in module.tensors
    )


def stage_costs(plan: Plan) -> dict[str, Cost]:
    spec, quant, size, timing = plan.spec, plan.settings.quant, weights_size(plan), plan.settings.benchmark
    a_token = 2 * spec.active_parameters / (machine.flops_a_thread() * plan.threads)  # seconds in a prompt
    decoding = size * spec.active_parameters / spec.parameters / 1.3e10  # seconds a generated token: memory bound
    block, scoring = 4 * spec.block_parameters, plan.scoring

    def activations(length: int) -> float:
        return 16 * length * (spec.intermediate_size + 2 * spec.hidden_size)

    calibrate, tokens = Cost(0.5, 0.1e9), plan.calibration.tokens if plan.calibration else 0
    if plan.calibration and plan.needs == "statistics":
        memory = (
            _TORCH_MEMORY + block + 4 * tokens * spec.hidden_size + plan.threads * activations(plan.calibration.length)
        )
        calibrate = Cost(8 + 1.2 * tokens * a_token, memory)
    elif plan.calibration:
        calibrate = Cost(5, _TORCH_MEMORY)
    logits = 4 * scoring.length * spec.vocab_size
    passes = 2 * scoring.tokens + (6 if quant.activation_bits else 3) * scoring.length + 900
    timed = timing.runs + 1
    quantize = plan.method.cost(spec, quant, tokens, plan.threads)
    if quant.has_ranges:
        memory = max(quantize.memory, _TORCH_MEMORY + block + 4 * tokens * spec.hidden_size)
        quantize = replace(quantize, seconds=quantize.seconds + 1.2 * tokens * a_token, memory=memory)
    return {
        "load": Cost(1.5 + sum(plan.weight_files.values()) / (_HASHED_A_SECOND * min(plan.threads, 4)), 0.2e9),
        "calibrate": calibrate,
        "quantize": quantize,
        "export": Cost(2 + size / _WRITTEN_A_SECOND, _TORCH_MEMORY),
        "verify": Cost(
            15 + spec.num_layers * 0.4 + passes * a_token + 100 * decoding + 12 * 1e-9 * spec.parameters,
            _TORCH_MEMORY
            + max(block, plan.target.running_memory(spec, size))
            + 8 * logits
            + activations(scoring.length),
        ),
        "benchmark": Cost(
            3 + spec.num_layers * 0.1 + timed * (timing.prompt_tokens * a_token + 2 * timing.new_tokens * decoding),
            0.3e9 + 1.2 * size,
        ),
    }
