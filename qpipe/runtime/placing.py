"""`device`, `device_map` and `max_memory` -> a device for each part of a model."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from qpipe.errors import refusal
from qpipe.model.compat import tree_leaves, tree_map_only
from qpipe.support import units

Device = int | str | torch.device
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_USABLE = 0.85  # of a GPU's free memory: the rest is for activations and the KV cache


def as_device(named: Device) -> torch.device:
    try:
        device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    except (RuntimeError, TypeError):
        raise refusal(
            f"{named!r} is not a device.", 'use "cpu", "cuda:0" or a GPU\'s number; nothing runs from disk.'
        ) from None
    if device.type != "cuda" or (device.index or 0) < torch.cuda.device_count():
        with suppress(RuntimeError, AssertionError, ImportError):  # how torch meets each kind that it lacks
            return torch.empty(0, device=device).device
    raise refusal(f"torch finds no {device} on this machine.", 'pass device="cpu", or leave the device out.')


def parts_of(model: nn.Module, prefix: str = "") -> list[str]:
    """The modules that go to one device whole: each block, and what is outside the blocks."""
    found = []
    for name, child in model.named_children():
        if isinstance(child, nn.ModuleList):
            found += [f"{prefix}{name}.{number}" for number in range(len(child))]
        elif any(isinstance(own, nn.ModuleList) for own in child.modules()):
            found += parts_of(child, f"{prefix}{name}.")
        else:
            found.append(prefix + name)
    return found


def rooms_of(max_memory: Mapping[int | str, int | str] | None) -> dict[torch.device, float]:
    """The bytes that each GPU may take."""
    if max_memory is None:
        return {as_device(gpu): _USABLE * torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())}
    sizes = {
        key: own if isinstance(own, int | float) else units.parse_size(str(own)) for key, own in max_memory.items()
    }
    if unread := [key for key, size in sizes.items() if size is None]:
        raise refusal(f"max_memory has {max_memory[unread[0]]!r}, which is not a size.", 'write it as in {0: "20GiB"}.')
    return {as_device(key): size or 0 for key, size in sizes.items() if key not in ("cpu", "disk")}


def spread(sizes: dict[str, int], rooms: dict[torch.device, float], evenly: bool) -> dict[str, torch.device]:
    """The parts in order, over the GPUs in order. What none has room for runs on the CPU."""
    total, left = sum(sizes.values()), dict(rooms)
    if evenly and sum(rooms.values()) > total:
        largest = max(sizes.values())
        left = {gpu: min(room, room * total / sum(rooms.values()) + largest) for gpu, room in rooms.items()}
    placed, queue = {}, list(left)
    for name, size in sizes.items():
        while queue and left[queue[0]] < size:
            queue.pop(0)
        placed[name] = queue[0] if queue else torch.device("cpu")
        if queue:
            left[queue[0]] -= size
    return placed


def device_of(name: str, places: dict[str, torch.device]) -> torch.device:
    """By the longest entry that holds the module or the tensor."""
    holders = [own for own in places if not own or f"{name}.".startswith(f"{own}.")]
    if not holders:
        raise refusal(f"device_map has no device for {name}.", 'add it, or an entry "" for all the rest.')
    return places[max(holders, key=len)]


def bridge(module: nn.Module, device: torch.device) -> None:
    """The module takes its inputs from any device, and gives its outputs back there."""
    module.register_buffer("place", torch.empty(0, device=device), persistent=False)  # it follows a later `to`
    module.forward = MethodType(_bridged, module)


def _bridged(module: Any, *arguments: Any, **keywords: Any) -> Any:
    given, device = (arguments, keywords), module.place.device
    home = next((leaf.device for leaf in tree_leaves(given) if isinstance(leaf, Tensor)), device)
    arguments, keywords = tree_map_only(Tensor, partial(Tensor.to, device=device), given)
    return tree_map_only(Tensor, partial(Tensor.to, device=home), type(module).forward(module, *arguments, **keywords))
