"""The solver's time, memory and disk, from the shapes. The plan imports this, so it needs no torch."""

from qpipe.arch.spec import ModelSpec, Module
from qpipe.quantization.methods import Cost
from qpipe.quantization.solver.techniques import Techniques
from qpipe.support import machine

SPILL_BYTES = 2**29  # a larger buffer of activations is a file
SENSITIVITY_TOKENS = 4096
_GPU_FLOPS = 2e13


def inner_width(spec: ModelSpec) -> int:
    """The most inputs that the writers of one step have together."""
    return max(
        sum(spec.block(index)[branch.writer].shape[1] for branch in step if not branch.experts)
        for index in range(spec.num_layers)
        for step in spec.steps(index)
    )


def solver_cost(spec: ModelSpec, use: Techniques, tokens: int, threads: int, gpu: bool, budget: bool) -> Cost:
    hidden, block, head = spec.hidden_size, spec.block_parameters, spec.vocab_size * spec.hidden_size
    followed = use.correction * tokens
    sets = [[spec.block(i)[role] for role in roles] for i in range(spec.num_layers) for roles in spec.input_sets(i)]
    widest = max(modules[0].shape[1] for modules in sets)

    def solving(modules: list[Module]) -> float:
        outputs, inputs, share = sum(m.shape[0] for m in modules), modules[0].shape[1], spec.share_of_tokens(modules[0])
        moments = share * tokens * inputs * (inputs + 256) + (share == 1) * 2 * followed * inputs * hidden
        return moments + inputs**2 * (use.feedback * (inputs + outputs) + bool(followed) * 4 * outputs)

    active = sum(module.count * spec.share_of_tokens(module) for modules in sets for module in modules)
    flops = 2 * active * (tokens + followed) + sum(map(solving, [*sets, [spec.head]]))
    flops += budget * 8 * spec.active_parameters * min(tokens, SENSITIVITY_TOKENS)
    buffers = [4 * tokens * hidden, 4 * followed * hidden, 4 * tokens * inner_width(spec)]
    buffers.append(budget * 4 * min(tokens, SENSITIVITY_TOKENS) * hidden * spec.num_layers)
    in_memory, spilled = (sum(size for size in buffers if (size > SPILL_BYTES) == past) for past in (False, True))
    disk = spilled + 2 * sum(buffers[:2])
    if gpu:
        moved = spec.num_layers * 4 * tokens * (12 * hidden + 4 * widest)
        seconds = 15 + flops / _GPU_FLOPS + moved / 5e9 + spec.parameters * 1.5e-8 + spec.num_layers * hidden * 1e-3
        return Cost(seconds, 2e9 + in_memory + 4 * widest * hidden + head, disk=disk)
    loops = spec.parameters * (1.0e-7 if use.search else 6e-8) / threads + spec.num_layers * hidden * 5e-4
    matrices = 4 * widest * ((4 if use.feedback else 2) * widest + (2 * hidden if followed else 0))
    memory = 0.6e9 + in_memory + 5 * block + max(matrices, 2 * head) + threads * 8192 * widest
    return Cost(6 + flops / (machine.flops_a_thread() * threads) + loops, memory, disk=disk)
