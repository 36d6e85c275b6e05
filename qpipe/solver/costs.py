"""The solver's time, memory and disk, from the shapes. The plan imports this, so it needs no torch."""

from qpipe.model.info import Linear, ModelInfo
from qpipe.solver.methods import Cost
from qpipe.solver.techniques import Techniques
from qpipe.support.speed import flops_a_thread

ACTIVATION_BYTES = 3 * 2**29  # what waiting lanes hold past this is in files
CLASS_BYTES = 0.7e9  # torch, and a model's class
SENSITIVITY_TOKENS, SENSITIVITY_WEIGHT_BYTES = 4096, 2**30
TOWERS_AT_ONCE = 4  # images that a vision part encodes side by side, each on one thread
_GPU_FLOPS = 2e13


def activation_bytes(info: ModelInfo, tokens: float) -> float:
    """The most that lanes hold while they wait: the stream, its copies, and the widest layer's inputs."""
    return 4 * tokens * (6 * info.hidden_size + info.widest_input)


def pass_cost(info: ModelInfo, tokens: float, threads: int) -> Cost:
    """Of one pass of the calibration text in lanes."""
    activations = activation_bytes(info, tokens)
    memory = (
        CLASS_BYTES
        + min(activations, ACTIVATION_BYTES)
        + 4 * info.group_parameters
        + threads * 8192 * info.widest_input
    )
    disk = max(activations - ACTIVATION_BYTES, 0) + 8 * tokens * info.hidden_size
    return Cost(8 + 2.4 * tokens * info.active_parameters / (flops_a_thread() * threads), memory, disk=disk)


def solver_cost(info: ModelInfo, use: Techniques, tokens: int, threads: int, gpu: bool, budget: bool) -> Cost:
    hidden, widest, blocks = info.hidden_size, info.widest_input, len(info.blocks)
    followed, groups = use.correction * tokens, list(info.groups.values())

    def solving(group: list[Linear]) -> float:
        outputs, inputs, share = sum(own.shape[0] for own in group), group[0].shape[1], info.share_of_tokens(group[0])
        hessians = share * tokens * inputs * (inputs + 256) + (share == 1) * 2 * followed * inputs * hidden
        return hessians + inputs**2 * (use.feedback * (inputs + outputs) + bool(followed) * 4 * outputs)

    active = sum(own.count * info.share_of_tokens(own) for group in groups for own in group)
    flops = 2 * active * (tokens + followed) + sum(map(solving, [*groups, [info.head]]))
    flops += budget * 8 * info.active_parameters * min(tokens, SENSITIVITY_TOKENS)
    lanes = pass_cost(info, tokens + followed, threads)
    disk = lanes.disk + budget * 4 * min(tokens, SENSITIVITY_TOKENS) * hidden * blocks
    codes = max(sum(own.count for own in part) for part in info.parts.values())
    if gpu:
        seconds = 15 + flops / _GPU_FLOPS + info.parameters * 1.5e-8 + blocks * hidden * 1e-3
        return Cost(seconds, 3e9 + 8 * info.group_parameters + codes, disk=disk)
    loops = info.parameters * (1.0e-7 if use.search else 6e-8) / threads + blocks * hidden * 5e-4
    matrices = 4 * widest * ((4 if use.feedback else 2) * widest + (2 * hidden if followed else 0))
    memory = (
        lanes.memory
        + codes
        + max(matrices, 4 * info.group_parameters, budget * SENSITIVITY_WEIGHT_BYTES * (codes > 2**26))
    )
    return Cost(12 + flops / (flops_a_thread() * threads) + loops, memory, disk=disk)
