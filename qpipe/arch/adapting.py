"""Lays a LoRA adapter over its base model's tensors."""

from dataclasses import replace

from qpipe.arch.matching import TensorMap, match_tensors
from qpipe.arch.naming import matches, own_names
from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.lora import Adapter
from qpipe.checkpoint.tensors import TensorInfo
from qpipe.errors import refusal, some_of


def match_adapted(spec: ModelSpec, stored: dict[str, TensorInfo], adapter: Adapter) -> tuple[ModelSpec, TensorMap]:
    """The adapter can untie the head, and change the size of the vocabulary."""

    def by_own_name(names: list[str]) -> dict[str, str]:
        return {name: name for name in names} | own_names(spec, [n for n in names if not matches(n, spec.names.vision)])

    base, names = by_own_name(list(stored)), by_own_name([*adapter.replaced, *adapter.updates])
    tensors = {base[name]: info for name, info in stored.items()}
    replaced = {names[name]: info for name, info in adapter.replaced.items()}
    updates = {names[name]: own for name, own in adapter.updates.items() if not matches(name, spec.names.vision)}
    embedding, head = spec.embedding.weight, spec.ends["head"].weight
    if spec.tied and {embedding, head} & {*replaced, *updates}:
        shared = tensors.get(embedding) or tensors.get(head) or replaced.get(embedding)
        if shared and embedding in replaced and replaced[embedding].shape != shared.shape:
            shared = replaced[embedding]  # resized while they were tied
        tensors |= dict.fromkeys((embedding, head), shared) if shared else {}
        spec = replace(spec, tied=False)
    if embedding in replaced and replaced[embedding].shape:
        spec = replace(spec, vocab_size=replaced[embedding].shape[0])
    placed = match_tensors(spec, tensors | replaced)
    if unfit := [
        name
        for name, own in updates.items()
        if name not in placed.used
        or placed.used[name].shape != (own.left.shape[0], own.right.shape[1])
        or (own.lengths and own.lengths.shape != own.left.shape[:1])
    ]:
        cause = f"the adapter changes {some_of(unfit)}, which the base model does not have in that shape."
        raise refusal(cause, "set model.base to the model that the adapter was trained on.")
    return spec, replace(placed, updates=updates)
