"""The model's own forward on a checkpoint, with each weight read when it is used.

Everything runs in float32 whatever the stored type: every CPU has it, and BF16 activations cannot overflow it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from qpipe.checkpoint.tensors import Array
from qpipe.errors import Refusal, refusal, some_of
from qpipe.model import linear as exact
from qpipe.model.compat import Piece, Placement
from qpipe.model.info import Linear
from qpipe.model.network import Matmul, Network, Parameter, Pass
from qpipe.model.source import SourceModel
from qpipe.model.tensors import View, as_slice

Floats = Callable[[str, Array | slice], Array | Tensor]  # some rows of one of the model's tensors
Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # inputs, weight and bias
_HEAD_ROWS = 8192


@dataclass(frozen=True)
class Slot:
    """Rows of one of the model's tensors, and the rows of a parameter, or of its expert, that they are."""

    name: str
    rows: range
    into: range
    transposed: bool = False  # the parameter has them as columns


class StreamedModel(Network):
    """`placements` say which stored tensors make each parameter, and `views` where the model's tensors lie in those.

    So a mapping, which names the views, cannot move a value from where the class would load it.
    """

    def __init__(
        self,
        module: Any,
        source: SourceModel,
        placements: dict[str, Placement],
        views: dict[str, View],
        label: str,
        device: torch.device,
    ) -> None:
        super().__init__(module, device)
        self.source, self.info, self.label = source, source.info, label
        self._slots: dict[tuple[Parameter, int | None], list[Slot]] = {}
        self._views: dict[tuple[str, int | None], list[tuple[str, View]]] = {}
        for name, view in views.items():
            self._views.setdefault((view.stored, view.expert), []).append((name, view))
        self._placements: dict[Parameter, Placement] = {}
        for name, placement in placements.items():
            if name not in self.parameters:
                self._fill_buffer(name, placement)
            elif self._is_viewed(placement) or self.parameters[name] not in self._placements:
                self._placements[self.parameters[name]] = placement
                self.parameters[name].is_stack = 0 in placement.pieces or (placement.stored[0], 0) in self._views

    def _is_viewed(self, placement: Placement) -> bool:
        return any((placement.stored[0], expert) in self._views for expert in (None, 0))

    def _fill_buffer(self, name: str, placement: Placement) -> None:
        stored = self.source.tensor_map.stored
        if self.info.spec is None and self._is_viewed(placement):  # the mapped families compute theirs
            tensors = {
                key: torch.from_numpy(self.source.read(View(key, stored[key].shape))) for key in placement.stored
            }
            self.module.get_buffer(name).copy_(
                placement.convert(tensors) if placement.convert else tensors[placement.stored[0]]
            )

    @cached_property
    def head(self) -> Parameter:
        stored = self.source.tensor_map.used[self.info.head.weight].stored
        owners = [own for own, placement in self._placements.items() if stored in placement.stored]
        output = getattr(self.module.get_output_embeddings(), "weight", None)
        return output.backing if self.info.spec and output is not None else owners[-1]

    def placement(self, parameter: Parameter) -> Placement:
        if parameter not in self._placements:
            raise refusal(
                f"{self.label} computes with {parameter.name}, which the checkpoint lacks.", "fetch it again."
            )
        return self._placements[parameter]

    def slots(self, parameter: Parameter, expert: int | None) -> list[Slot]:
        """Empty for a parameter that is computed from its tensors in some other way than by moving rows."""
        if (parameter, expert) not in self._slots:
            placement = self.placement(parameter)
            pieces = placement.pieces.get(expert, [])
            if placement.whole:
                shape = parameter.shape[expert is not None :] or (1,)
                every = range(shape[-1] if placement.transposed else shape[0])
                pieces = [Piece(placement.stored[0], expert, every, every)]
            self._slots[parameter, expert] = [slot for own in pieces for slot in self._slots_of(own, placement)]
        return self._slots[parameter, expert]

    def _slots_of(self, piece: Piece, placement: Placement) -> list[Slot]:
        found, views = [], self._views.get((piece.stored, piece.expert), [])
        for name, view in views:
            if view.transposed and not placement.whole:
                raise self._differs([name])
            if view.transposed or piece.rows == range(sum(len(own.rows) for _, own in views)):
                into = view.rows if view.transposed else piece.into[as_slice(view.rows)]
                found.append(Slot(name, range(len(into)), into, view.transposed != placement.transposed))
            elif len(views) == 1 or view.rows == piece.rows:
                found.append(Slot(name, piece.rows if len(views) == 1 else range(len(piece.rows)), piece.into))
        if not found:
            raise self._differs([piece.stored])
        return found

    def _differs(self, names: list[str]) -> Refusal:
        cause = (
            f"the mapping {self.info.family} leaves out or turns {some_of(names)}, which {self.label} computes with."
        )
        return refusal(cause, "correct the mapping's names and properties (docs/new-family.md).")

    def tensors_of(self, placement: Placement) -> dict[str, str]:
        """The model's name for each stored tensor that is converted whole."""
        if unviewed := [key for key in placement.stored if (key, None) not in self._views]:
            raise self._differs(unviewed)
        return {key: self._views[key, None][0][0] for key in placement.stored}

    def linears(self, parameter: Parameter, expert: int | None) -> list[Linear]:
        slots = self.slots(parameter, expert)
        return [
            self.info.by_weight[name]
            for name in dict.fromkeys(own.name for own in slots)
            if name in self.info.by_weight
        ]

    def linears_in(self, block: str) -> list[Linear]:
        found = (
            linear
            for own in self.parameters_in(block).values()
            if own in self._placements and self._is_viewed(self._placements[own])
            for expert in (range(own.shape[0]) if own.is_stack else [None])
            for linear in self.linears(own, expert)
        )
        return list({linear.name: linear for linear in found}.values())


class Weights:
    """Parameters as tensors on the model's device, from any thread. It keeps the latest `limit` bytes."""

    def __init__(self, model: StreamedModel, floats: Floats, limit: float = 0, linear: Product = exact.linear) -> None:
        self._linear = linear
        self.model, self._floats, self._limit, self._lock = model, floats, limit, threading.Lock()
        self._held: dict[tuple[Parameter, int | None], Tensor] = {}

    def clear(self) -> None:
        self._held.clear()

    def held(self, parameter: Parameter, expert: int | None) -> tuple[Tensor, bool]:
        """A parameter or an expert of it, and whether the class holds that transposed."""
        slots = self.model.slots(parameter, expert)
        with self._lock:
            values = self._held.get((parameter, expert))
            if values is None:
                values = self._held[parameter, expert] = self._read(parameter, slots).to(self.model.device)
                while self._held and sum(own.nbytes for own in self._held.values()) > self._limit:
                    del self._held[next(iter(self._held))]
        return values, bool(slots) and slots[0].transposed

    def _read(self, parameter: Parameter, slots: list[Slot]) -> Tensor:
        placement = self.model.placement(parameter)
        if not slots and placement.convert:
            names = self.model.tensors_of(placement)
            return placement.convert(
                {
                    key: torch.as_tensor(self._floats(own, slice(None)), device=self.model.device)
                    for key, own in names.items()
                }
            )
        parts = [torch.as_tensor(self._floats(own.name, as_slice(own.rows)), device=self.model.device) for own in slots]
        if len(slots) == 1:
            return parts[0].to(parameter.dtype)
        joined = parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]), dtype=torch.float32)
        for slot, part in zip(slots, parts, strict=True):
            joined[as_slice(slot.into)] = part
        return joined

    def values(self, parameter: Parameter, expert: int | None) -> Tensor:
        if parameter.is_stack and expert is None:
            return torch.stack([self.values(parameter, own) for own in range(parameter.shape[0])])
        values, transposed = self.held(parameter, expert)
        return values.mT if transposed or values.shape != parameter.shape[expert is not None :] else values

    def rows(self, parameter: Parameter, ids: Tensor) -> Tensor:
        slots, wanted = self.model.slots(parameter, None), ids.cpu().numpy().reshape(-1)
        if not slots or slots[0].transposed:
            return self.values(parameter, None)[ids]
        found = torch.empty(len(wanted), parameter.shape[1], dtype=torch.float32, device=ids.device)
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < parameter.shape[0]:
            raise IndexError(f"{parameter.name} has no row {wanted.max()}")
        for slot in slots:
            places, rest = np.divmod(wanted - slot.into.start, slot.into.step)
            if (own := (rest == 0) & (places >= 0) & (places < len(slot.into))).any():
                values = self._floats(slot.name, slot.rows.start + slot.rows.step * places[own])
                found[torch.from_numpy(own)] = torch.as_tensor(values).to(found)
        return found.view(*ids.shape, -1)

    def matrices(self, call: Matmul) -> Iterator[tuple[slice, Tensor]]:
        """Runs of rows of a matmul's weight, as [outputs, inputs]. Only the head comes in more than one."""
        if call.parameter is self.model.head and not call.transposed:
            slots = self.model.slots(call.parameter, None)
            is_plain = (
                len(slots) == 1 and not slots[0].transposed and slots[0].rows == slots[0].into == range(call.width)
            )
            for run in (slice(at, min(at + _HEAD_ROWS, call.width)) for at in range(0, call.width, _HEAD_ROWS)):
                if is_plain:
                    yield run, torch.as_tensor(self._floats(slots[0].name, run), device=self.model.device).float()
                else:
                    yield run, self.rows(call.parameter, torch.arange(run.start, run.stop, device=self.model.device))
            return
        values, transposed = self.held(call.parameter, call.expert)
        is_ready = transposed == call.transposed or self.model.placement(call.parameter).apart
        yield slice(None), values if is_ready else values.T

    def multiply(self, call: Matmul) -> Tensor:
        outputs = None
        for rows, matrix in self.matrices(call):
            if rows == slice(None):
                return self._linear(call.inputs, matrix, call.bias)
            outputs = call.inputs.new_empty(*call.inputs.shape[:-1], call.width) if outputs is None else outputs
            outputs[..., rows] = self._linear(call.inputs, matrix, None if call.bias is None else call.bias[rows])
        assert outputs is not None
        return outputs


@dataclass(frozen=True)
class Hooks:
    """They see values on their way, and return what is to be used in their place."""

    inputs: Callable[[list[Linear], Tensor], Tensor] | None = None  # of the layers that one matmul computes
    cached: Callable[[int, str, Tensor], Tensor] | None = None  # a block's "k" or "v", as a KV cache would hold it


class _Intercepting(TorchFunctionMode):
    def __init__(self, owner: "StreamedPass") -> None:
        super().__init__()
        self._owner = owner

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is Tensor.bfloat16:  # Falcon's class rounds ALiBi's biases so, which no runtime of ours does
            return args[0]
        if function is scaled_dot_product_attention and (cached := self._owner.hooks.cached):
            index = self._owner.calls - 1
            args = (args[0], cached(index, "k", args[1]), cached(index, "v", args[2]), *args[3:])
        return function(*args, **kwargs or {})


class StreamedPass(Pass):
    def __init__(self, weights: Weights, hooks: Hooks | None = None) -> None:
        super().__init__(weights.model)
        self.model, self.weights, self.hooks = weights.model, weights, hooks or Hooks()

    def values(self, parameter: Parameter, expert: int | None) -> Tensor:
        return self.weights.values(parameter, expert)

    def rows(self, parameter: Parameter, ids: Tensor) -> Tensor:
        return self.weights.rows(parameter, ids)

    def is_head(self, call: Matmul) -> bool:
        return call.parameter is self.model.head and self.block is None

    def matmul(self, call: Matmul) -> Tensor:
        if self.hooks.inputs and (linears := self.model.linears(call.parameter, call.expert)):
            call.inputs = self.hooks.inputs(linears, call.inputs)
        if call.outputs is None:
            return self.weights.multiply(call)
        return call.outputs if call.bias is None else call.outputs + call.bias

    def intercepting(self) -> AbstractContextManager[Any]:
        has_alibi = self.model.info.spec is not None and self.model.info.spec.positions == "alibi"
        return _Intercepting(self) if has_alibi or self.hooks.cached else nullcontext()

    def forward(self, tokens: Tensor, **inputs: Any) -> Tensor:
        with self.intercepting():
            return super().forward(tokens, **inputs)
