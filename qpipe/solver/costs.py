"""The solver's time, memory and disk, from the shapes. The plan imports this, so it needs no torch."""

from qpipe.model.info import Linear, ModelInfo
from qpipe.solver.methods import Cost
from qpipe.solver.techniques import Techniques
from qpipe.support.speed import flops_a_thread

ACTIVATION_BYTES = 3 * 2**29  # what waiting lanes hold past this is in files
SET_ASIDE_BYTES = 2**27  # and so are matrices past this that are only read
CLASS_BYTES = 0.7e9  # torch, and a model's class
SENSITIVITY_TOKENS, BACKWARD_WEIGHT_BYTES = 4096, 2**30
HELD_BACK_TOKENS = 4096  # on which high effort has to beat normal
GUIDANCE_TOKENS, _WIDEST_TILE = 65_536, 1536
TOWERS_AT_ONCE = 4  # images that a vision part encodes side by side, each on one thread
_GPU_FLOPS = 2e13
# Fitted to SmolLM2-135M and Mistral-7B's shape.
_EFFICIENCY = 1.2  # of the solver's products, most of them in integers, against large ones in float32
_A_VALUE, _A_WEIGHT, _A_SEARCH, _A_COLUMN = 8, 45, 22, 60_000  # ns for an activation, a weight, and a layer's input
_ATTENDED = 512  # tokens in a sample, about
_START = 10  # seconds
_SPILLED_A_SECOND = 4e8  # bytes of activations, in each block


def is_guided(linear: Linear) -> bool:
    """An expert sees too few tokens, and the head has too many outputs."""
    return linear.block is not None and linear.expert is None


def tile_of(outputs: int) -> int:
    """How many of a layer's outputs are guided together."""
    return next(size for size in range(min(outputs, _WIDEST_TILE), 0, -1) if outputs % size == 0)


def wave_tokens(gpu: bool) -> int:
    return 32_768 if gpu else 4096


def activation_limit(info: ModelInfo) -> int:
    """Less where a Hessian and its factor take much themselves."""
    return max(ACTIVATION_BYTES - 8 * info.widest_input**2, ACTIVATION_BYTES // 6)


def activation_bytes(info: ModelInfo, tokens: float) -> float:
    """The most that lanes hold while they wait: the stream, its copies, and the widest layer's inputs."""
    return 4 * tokens * (6 * info.hidden_size + info.widest_input)


def _as_flops(nanoseconds: float) -> float:
    """Of work that wider vector instructions do not speed up."""
    return nanoseconds * 1e-9 * _EFFICIENCY * flops_a_thread()


def _forward_flops(info: ModelInfo) -> float:
    """Of one token in the blocks."""
    weights = sum(own.count * info.share_of_tokens(own) for block in info.by_block for own in block)
    others = 4 * _ATTENDED * info.hidden_size + _as_flops(_A_VALUE) * activation_bytes(info, 1) / 4
    return 2 * weights + others * len(info.blocks)


def _head_flops(info: ModelInfo, products: int) -> float:
    """Of one token, with its softmax."""
    return 2 * products * info.head.count + _as_flops(_A_VALUE) * info.vocab_size


def _seconds(flops: float, threads: int) -> float:
    return _START + flops / (_EFFICIENCY * flops_a_thread() * threads**0.93)


def pass_cost(info: ModelInfo, tokens: float, threads: int) -> Cost:
    """Of one pass of the calibration text in lanes."""
    activations = activation_bytes(info, tokens)
    memory = (
        CLASS_BYTES
        + min(activations, activation_limit(info))
        + 4 * info.group_parameters
        + threads * 8192 * info.widest_input
    )
    disk = max(activations - activation_limit(info), 0) + 8 * tokens * info.hidden_size
    return Cost(_seconds(tokens * _forward_flops(info), threads), memory, disk=disk)


def comparison_seconds(info: ModelInfo, threads: int, gpu: bool) -> float:
    """Of scoring two builds against the source."""
    flops = HELD_BACK_TOKENS * (3 * _forward_flops(info) + 4 * _head_flops(info, 1)) + 3 * 400 * info.parameters
    return _seconds(400 * (3 * info.parameters + 4 * HELD_BACK_TOKENS * info.vocab_size) if gpu else flops, threads)


def _guidance(info: ModelInfo, tokens: int, threads: int, gpu: bool) -> tuple[float, float, float]:
    """The flops, the memory and the disk of the pass there and back, and of the feedback between rows."""
    guided, blocks = [own for own in info.linears if is_guided(own)], len(info.blocks)
    tiles, wave = sum(own.shape[0] * tile_of(own.shape[0]) for own in guided), min(tokens, wave_tokens(gpu))
    flops = min(tokens, GUIDANCE_TOKENS) * (3 * _forward_flops(info) + _head_flops(info, 2) + tiles)
    flops += sum(own.count * (tile_of(own.shape[0]) + own.shape[1] + _as_flops(_A_WEIGHT)) for own in guided)
    kept, gradients = 4 * wave * info.hidden_size * blocks, 4 * wave * sum(own.shape[0] for own in guided) / blocks
    weights = min(4 * info.parameters / blocks, BACKWARD_WEIGHT_BYTES)
    logits = min(threads, wave / _ATTENDED) * 16 * _ATTENDED * info.vocab_size
    return flops, CLASS_BYTES + min(kept + gradients, activation_limit(info)) + weights + logits, 4 * tiles + kept


def solver_cost(info: ModelInfo, use: Techniques, tokens: int, threads: int, gpu: bool, budget: bool) -> Cost:
    hidden, widest, blocks = info.hidden_size, info.widest_input, len(info.blocks)
    codes = max(sum(own.count for own in part) for part in info.parts.values())
    followed, groups = use.correction * tokens, list(info.groups.values())

    def solving(group: list[Linear]) -> float:
        outputs, inputs, share = sum(own.shape[0] for own in group), group[0].shape[1], info.share_of_tokens(group[0])
        hessians = share * tokens * inputs * (inputs + 256) + (share == 1) * 2 * followed * inputs * hidden
        factors = (4 if use.trials else 1) * inputs / 3 + outputs * (1 + 2 * (share == 1) * bool(followed))
        loops = outputs * inputs * (_A_WEIGHT + use.search * _A_SEARCH) + _A_COLUMN * inputs * len(group)
        return hessians + use.feedback * inputs**2 * factors + (not gpu) * _as_flops(loops)

    flops = (tokens + followed) * _forward_flops(info) + sum(map(solving, [*groups, [info.head]]))
    flops += (not info.tied) * info.embedding.count * _as_flops(_A_WEIGHT)
    flops += budget * 8 * info.active_parameters * min(tokens, SENSITIVITY_TOKENS)
    lanes = pass_cost(info, tokens + followed, threads)
    disk = lanes.disk + budget * 4 * min(tokens, SENSITIVITY_TOKENS) * hidden * blocks
    guiding, backward, guides = _guidance(info, tokens, threads, gpu) if use.guidance else (0, 0, 0)
    flops, disk = flops + guiding, disk + guides
    if gpu:
        seconds = 15 + flops / _GPU_FLOPS + info.parameters * 1.5e-8 + blocks * hidden * 1e-3
        return Cost(seconds, 3e9 + 8 * info.group_parameters + codes, disk=disk)
    sums = 4 * widest * (2 * widest + (2 * hidden if followed else 0))  # of the held-out tokens, and of the others
    factors = 8 * widest**2 * use.feedback
    is_aside = 4 * widest**2 > SET_ASIDE_BYTES
    matrices, disk = sums + factors * (not is_aside), disk + factors * is_aside
    memory = (
        lanes.memory
        + codes
        + max(matrices, 4 * info.group_parameters, budget * BACKWARD_WEIGHT_BYTES * (codes > 2**26))
    )
    held = activation_bytes(info, tokens + followed)
    spilling = (held > activation_limit(info)) * blocks * held / _SPILLED_A_SECOND
    return Cost(_seconds(flops, threads) + spilling, max(memory, backward), disk=disk)
