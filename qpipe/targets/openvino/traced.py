"""A model that has no mapping as a stateful graph: its traced glue, and for each `Operation` the mapped ones' nodes."""

from collections.abc import Callable

import numpy as np
from openvino import opset13 as ops

from qpipe.model import operations as kinds
from qpipe.model.stream import Slot, StreamedModel, Weights
from qpipe.model.tracing import Program
from qpipe.solver.store import QuantizedModel
from qpipe.targets.openvino.accepts import why_not_paged
from qpipe.targets.openvino.attention import Attention, attend_to_all
from qpipe.targets.openvino.constants import Node, ints, key_of
from qpipe.targets.openvino.experts import Routing
from qpipe.targets.openvino.glue import Glue, type_of
from qpipe.targets.openvino.layers import Layers
from qpipe.targets.openvino.recurrence import Recurrence
from qpipe.targets.openvino.state import State, named_input, stateless
from qpipe.targets.openvino.vision import is_tower_layer


class Traced:
    """`model` is a program's graph. It reads the mapped files through this object, which must outlive it.

    It is stateful if it gives logits.
    """

    def __init__(
        self, tensors: QuantizedModel, network: StreamedModel, program: Program, always_sees_ahead: bool = False
    ) -> None:
        inputs = {name: named_input(name, type_of(own.dtype), own.shape) for name, own in program.inputs.items()}
        self._tensors, self._network, state = (
            tensors,
            network,
            State(inputs if program.outputs == ("logits",) else None),
        )
        self._weights, self._layers = Weights(network, tensors.floats), Layers(tensors)
        self._attention, self._recurrence = Attention(state, None, always_sees_ahead), Recurrence(state)
        self._routings: dict[object, Routing] = {}
        self._products: dict[object, Node] = {}
        fed = dict(inputs)
        if "position_ids" in fed and why_not_paged(tensors.info.mixing):  # a plain LLMPipeline would try that mode
            fed["position_ids"] = state.unpageable_positions()
        outputs = Glue(network, program).filled(fed.values(), self._lower)
        if program.outputs == ("logits",):
            self.model = state.model(*outputs)
        else:
            self.model = stateless(dict(zip(program.outputs, outputs, strict=True)), list(inputs.values()))

    def _lower(self, operation: kinds.Operation, inputs: list[Node]) -> Node:
        match operation:
            case kinds.Values(name):
                return self._values(name)
            case kinds.Lookup(name):
                return self._lookup(name, *inputs)
            case kinds.ExpertsProduct():  # before Product, which it is a kind of
                return self._experts_product(operation, inputs[0], self._routings[key_of(inputs[1])])
            case kinds.Product(name, _, transposed):
                return self._product(name, transposed, *inputs)
            case kinds.Dispatch(experts):
                self._routings[key_of(inputs[1])] = Routing(inputs[1], experts)
                return self._routings[key_of(inputs[1])].dispatch(inputs[0])
            case kinds.Combine():
                return self._routings[key_of(inputs[1])].combine(inputs[0], inputs[2])
            case kinds.Attend(scale, mask, cap):
                sinks = [ops.reshape(own, ints([1, -1, 1, 1]), False) for own in inputs[3:]]
                return self._attention(inputs[:3], scale, mask, cap, *sinks)
            case kinds.AttendToAll(scale):
                query, key, value, *added = inputs
                return attend_to_all(query, key, value, scale, *added)
            case kinds.Unpad():
                return self._recurrence.unpad(*inputs)
            case kinds.Convolve():
                return self._recurrence.convolve(*inputs)
            case kinds.DeltaRule():
                return self._recurrence.delta_rule(*inputs)
            case _:
                return self._recurrence.scan(*inputs)

    def _values(self, name: str) -> Node:
        parameter = self._network.parameters.get(name)
        values = self._weights.values(parameter, None) if parameter else self._network.module.get_buffer(name)
        return ops.constant(np.array(values.numpy(), order="C"), name=name)

    def _lookup(self, name: str, ids: Node) -> Node:
        slots = self._network.slots(self._network.parameters[name], None)
        if len(slots) == 1 and self._is_whole(slots[0]) and not slots[0].transposed:
            return self._layers.rows(slots[0].name, ids)
        return ops.gather(self._values(name), ids, ints(0))

    def _is_whole(self, slot: Slot) -> bool:
        return len(slot.rows) == self._tensors.source.tensor_map.used[slot.name].shape[0]

    def _is_layer(self, slot: Slot) -> bool:
        return slot.name in self._tensors.info.by_weight or is_tower_layer(self._tensors.info, slot.name)

    def _product(self, name: str, transposed: bool, inputs: Node) -> Node:
        slots = self._network.slots(self._network.parameters[name], None)
        if not slots or not all(map(self._is_layer, slots)):
            return ops.matmul(inputs, self._values(name), False, not transposed)
        return self._joined(slots, inputs, lambda at: self._layers.product(_layer(slots[at]), inputs))

    def _experts_product(self, operation: kinds.ExpertsProduct, rows: Node, routing: Routing) -> Node:
        stack = self._network.parameters[operation.name]
        slots = [self._network.slots(stack, expert) for expert in range(stack.shape[0])]
        outputs = self._joined(
            slots[0], rows, lambda at: self._layers.experts_product([_layer(own[at]) for own in slots], rows, routing)
        )
        if not operation.has_bias:
            return outputs
        return ops.add(outputs, ops.gather(self._values(f"{operation.name}_bias"), routing.experts, ints(0)))

    def _joined(self, slots: list[Slot], inputs: Node, product: Callable[[int], Node]) -> Node:
        """A parameter's outputs from those of its slots' layers: the class can fuse, split and interleave them."""
        parts = []
        for at, slot in enumerate(slots):
            if (key := (slot.name, key_of(inputs))) not in self._products:
                self._products[key] = product(at)
            whole = self._products[key]
            parts.append(whole if self._is_whole(slot) else ops.gather(whole, ints(slot.rows), ints(-1)))
        joined = parts[0] if len(parts) == 1 else ops.concat(parts, -1)
        order = np.argsort(np.concatenate([slot.into for slot in slots])).tolist()
        return joined if order == sorted(order) else ops.gather(joined, ints(order), ints(-1))


def _layer(slot: Slot) -> str:
    return slot.name.removesuffix(".weight")
