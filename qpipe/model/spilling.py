"""Keeps the activations of waiting lanes within a limit, by changing the storage under the tensors that they hold.

A CPU's go to mapped files, whose pages the system drops when it needs the memory. A GPU's go to the host.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch import Tensor, UntypedStorage

from qpipe.model import compat
from qpipe.model.network import Matmul, Network

_SMALLEST = 2**12


class Waiting(Protocol):
    @property
    def stop(self) -> object: ...

    def activations(self) -> list[Tensor]: ...


L = TypeVar("L", bound=Waiting)


def to_file(storage: UntypedStorage, folder: Path) -> None:
    """Its tensors stay usable, and the system can drop their pages. The file's space is freed with the mapping."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".spill") as file:
        file.write(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data)
        file.flush()
        compat.swap_storage(storage, UntypedStorage.from_file(file.name, True, storage.nbytes()))


class Spill:
    """`allowance` is the bytes that a lane may keep; None if they all fit. `at_once` lanes run between two spills."""

    def __init__(self, network: Network, folder: Path, allowance: int | None, at_once: int) -> None:
        self._device, self._folder, self._allowance, self._at_once = network.device, folder, allowance, at_once
        self._buffers = {own.untyped_storage() for own in network.module.buffers()}
        self._on_host: dict[UntypedStorage, UntypedStorage] = {}

    def waves(self, lanes: Sequence[L]) -> Iterator[Sequence[L]]:
        """The caller runs each wave. No lane runs while memory moves, as lanes can share a tensor."""
        if self._allowance is None:
            yield lanes
            return
        for wave in (lanes[at : at + self._at_once] for at in range(0, len(lanes), self._at_once)):
            for storage in (own for lane in wave for own in self._storages(lane) if self._on_host):
                if (kept := self._on_host.pop(storage, None)) is not None:
                    storage.resize_(kept.nbytes())
                    storage.copy_(kept)
            yield wave
            for lane in wave:
                self._spill(lane, self._allowance)

    def _storages(self, lane: Waiting) -> list[UntypedStorage]:
        found = dict.fromkeys(
            own.untyped_storage() for own in lane.activations() if own.device.type == self._device.type
        )
        return [own for own in found if own not in self._buffers]

    def _spill(self, lane: Waiting, allowance: int) -> None:
        on_cpu, storages = self._device.type == "cpu", self._storages(lane)
        if not on_cpu and isinstance(lane.stop, Matmul):  # the solver reads these, and what the lane keeps for it
            read = [lane.stop.inputs, *(own for own in vars(lane).values() if isinstance(own, Tensor))]
            storages = [own for own in storages if own not in {tensor.untyped_storage() for tensor in read}]
        elif not on_cpu:  # a block's result is about to be saved
            return
        resident = sorted((own for own in storages if not (on_cpu and own.filename)), key=UntypedStorage.nbytes)
        while resident and resident[-1].nbytes() >= _SMALLEST and sum(own.nbytes() for own in resident) > allowance:
            to_file(resident.pop(), self._folder) if on_cpu else self._to_host(resident.pop())

    def _to_host(self, storage: UntypedStorage) -> None:
        self._on_host[storage] = UntypedStorage(storage.nbytes()).copy_(storage)
        storage.resize_(0)
