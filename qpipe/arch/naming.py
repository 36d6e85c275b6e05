"""A checkpoint's tensors under the spec's names, with matrices as [outputs, inputs]."""

from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase

from qpipe.arch.spec import ModelSpec
from qpipe.arch.wiring import expert_role
from qpipe.checkpoint.tensors import TensorInfo


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def renamed(spec: ModelSpec, name: str) -> str:
    for other, own in spec.names.renames.items():
        name = f".{name}.".replace(f".{other}.", f".{own}.")[1:-1]
    return name


def own_names(spec: ModelSpec, names: Collection[str]) -> dict[str, str]:
    """The spec's name for each. A checkpoint that was saved from the base model's class has no prefix."""
    found, prefix = {name: renamed(spec, name) for name in names}, spec.names.optional_prefix
    if any(own.startswith(prefix) for own in found.values()):
        return found
    head = f"{spec.ends['head'].name}."
    return {name: own if own.startswith(head) else prefix + own for name, own in found.items()}


def stacks(spec: ModelSpec) -> dict[str, list[list[str]]]:
    """The tensors that could hold all the experts of a block: for each expert, the weights whose rows they have."""
    return {
        f"{spec.block_name(index)}.{name}": [
            [spec.block(index)[expert_role(role, number)].weight for role in roles]
            for number in range(spec.num_experts)
        ]
        for index, layer in enumerate(spec.layers)
        for name, roles in spec.names.stacked.items()
        if layer.has_experts
    }


def laid_out(spec: ModelSpec, tensors: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Views of the same bytes: stacked experts one by one, and transposed matrices the right way round."""
    found = dict(tensors)
    for name, experts in stacks(spec).items():
        stack, weights = found.get(name), [weight for expert in experts for weight in expert]
        if stack and len(stack.shape) == 3 and not stack.strides and len(experts) == stack.shape[0]:
            shape, size = (stack.shape[1] // len(experts[0]), stack.shape[2]), found.pop(name).size // len(weights)
            for number, weight in enumerate(weights):
                found[weight] = replace(stack, shape=shape, offset=stack.offset + number * size, size=size)
    for index in range(spec.num_layers) if spec.transposed else ():
        for module in spec.block(index).values():
            if (info := found.get(module.weight)) and len(info.shape) == 2:
                strides = info.strides or (info.shape[1], 1)
                found[module.weight] = replace(info, shape=info.shape[::-1], strides=strides[::-1])
    return found
