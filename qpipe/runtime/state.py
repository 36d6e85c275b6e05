"""`state_dict` and `load_state_dict` of a loaded model, in its checkpoint's names and format."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qpipe.errors import refusal
from qpipe.model.compat import Placement
from qpipe.model.tensors import as_slice
from qpipe.runtime.filling import assembled
from qpipe.runtime.layers import PackedLinear
from qpipe.runtime.reading import Contents
from qpipe.runtime.stored import mapped, write_safetensors

State = dict[str, Tensor]


@dataclass(eq=False)
class StoredState:
    """Quantized layers come from the mapped checkpoint, and float tensors from the model once they differ from it."""

    contents: Contents
    placements: dict[str, Placement]  # of the model's float tensors
    twins: dict[str, str]  # a tied parameter that is not stored -> the one that is
    names: frozenset[str] = frozenset()  # of the model's own state, as it was loaded
    copies: bool = True  # a caller that changes a view of the files would change what the layers are packed from

    def attach(self, model: Any) -> None:
        self.names = frozenset(model.state_dict())
        self.placements = {name: own for name, own in self.placements.items() if name in self.names}
        model.stored_state = self
        model.register_state_dict_post_hook(_give)
        model.register_load_state_dict_pre_hook(_take)

    def views(self, model: nn.Module) -> State:
        """`state_dict()` without its copies, for a caller that only reads."""
        self.copies = False
        try:
            return model.state_dict()
        finally:
            self.copies = True

    def _live(self, model: nn.Module) -> State:
        found = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        return {name: own.detach() for name, own in found if name in self.names}

    def tensors(self, model: nn.Module) -> State:
        """Views of the model and of the files."""
        live, stored = self._live(model), self.contents.tensors
        found = dict(stored)
        for name, placement in self.placements.items():
            if (own := live.get(name)) is None or own.is_meta:
                continue
            before = assembled(placement, stored, own.shape)
            is_plain = placement.whole and not placement.transposed
            if before is None or (is_plain and before.dtype == own.dtype) or not torch.equal(before.to(own), own):
                found |= _taken_apart(name, placement, own, stored)
        for name, twin in self.twins.items():
            if name in live and twin in live and not _are_equal(live[name], live[twin]):
                found[name] = live[name]
        return found

    def load(self, model: nn.Module, given: State, assign: bool) -> State:
        """Packs the quantized layers that differ, and returns the values of the model's own tensors."""
        live, before = self._live(model), self.contents.tensors
        whole = self.tensors(model) | given
        changed = {name: own for name, own in given.items() if name in before and not _are_same(own, before[name])}
        layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, PackedLinear)
            and any(name in changed for read in layer.readers for name in read.tensor_names)
        ]
        self.contents.tensors = before | _spilled(changed)
        for count, layer in enumerate(layers):
            try:
                layer.pack()
            except Exception:
                self.contents.tensors = before
                for done in layers[:count]:
                    done.pack()
                raise
        values = dict(live)
        for name, placement in self.placements.items():
            is_given = name in live and any(key in given for key in placement.stored)
            if is_given and (own := assembled(placement, whole, live[name].shape)) is not None:
                values[name] = own.to(live[name]) if assign else own
        for name, twin in self.twins.items():
            if name in live and twin in live:
                values[name] = whole.get(name, values[twin])
        return values


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.is_meta or second.is_meta or (first.device == second.device and first.is_set_to(second)):
        return True
    return torch.equal(first, second.to(first))


def _are_same(given: Tensor, stored: Tensor) -> bool:
    return given.dtype == stored.dtype and torch.equal(given.cpu(), stored)


def _taken_apart(name: str, placement: Placement, values: Tensor, stored: State) -> State:
    """The inverse of `assembled`."""
    if placement.whole:
        return {placement.stored[0]: values.mT if placement.transposed else values}
    pieces = [(expert, piece) for expert, own in placement.pieces.items() for piece in own]
    if not pieces:
        cause = f"{name} has changed, and transformers made it from {placement.stored[0]} in a way that has no inverse."
        raise refusal(cause, "change that tensor in state_dict() instead, and pass the result to load_state_dict.")
    found = {key: stored[key].to(values.dtype, copy=True) for key in placement.stored}
    for expert, piece in pieces:
        target = found[piece.stored] if piece.expert is None else found[piece.stored][piece.expert]
        target[as_slice(piece.rows)] = (values if expert is None else values[expert])[as_slice(piece.into)]
    return found


def _spilled(tensors: State) -> State:
    """As views of a file without a name, so that the model holds no second copy in memory."""
    if not tensors:
        return {}
    with tempfile.TemporaryDirectory(prefix="qpipe-", ignore_cleanup_errors=True) as folder:
        write_safetensors(path := Path(folder) / "state.safetensors", tensors)
        return mapped(path)


def _give(model: Any, state: State, prefix: str, _: Any) -> None:
    own: StoredState = model.stored_state
    for name in own.names:
        state.pop(prefix + name, None)
    for name, tensor in own.tensors(model).items():
        state[prefix + name] = tensor.clone() if own.copies and tensor is own.contents.tensors.get(name) else tensor


def _take(
    model: Any,
    state: State,
    prefix: str,
    metadata: dict[str, Any],
    _strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Leaves torch the model's own tensors to copy, under the model's names."""
    own: StoredState = model.stored_state
    given, faults = {}, []
    for name, held in own.tensors(model).items():
        found = state.pop(prefix + name, None)
        if found is None:
            missing.append(prefix + name)
        elif fault := _misfit(found, held):
            faults.append(f"{prefix}{name} is {fault}, and the model's is {held.dtype} {list(held.shape)}.")
        else:
            given[name] = found.detach()
    unexpected += [prefix + name for name in own.names if prefix + name in state]
    errors += faults
    values = own.load(model, {} if faults else given, metadata.get("assign_to_params_buffers", False))
    state.update({prefix + name: tensor for name, tensor in values.items()})


def _misfit(found: Any, held: Tensor) -> str | None:
    """Floats may come in another type, but codes may not."""
    if not isinstance(found, Tensor):
        return f"a {type(found).__name__}"
    are_floats = all(own.is_floating_point() and own.itemsize > 1 for own in (found, held))
    fits = found.shape == held.shape and (are_floats or found.dtype == held.dtype)
    return None if fits else f"{found.dtype} {list(found.shape)}"
