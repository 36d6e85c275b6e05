"""A stateful graph's inputs and variables, as GenAI knows them."""

import re
from collections.abc import Sequence

import openvino as ov
from openvino import opset13 as ops
from openvino.op.util import Variable, VariableInfo

from qpipe.targets.openvino import NOT_PAGED
from qpipe.targets.openvino.constants import Node, floats, ints, size_of, tail

_AUTOMATIC = re.compile(r"[A-Z]\w*_\d+(\.\d+)?")


def named_input(name: str, kind: ov.Type, shape: list[int]) -> Node:
    node = ops.parameter(shape, kind, name=name)
    node.output(0).set_names({name})
    return node


def embedded_inputs(width: int) -> dict[str, Node]:
    """For a `State` whose tokens come as vectors."""
    kinds = {"inputs_embeds": (ov.Type.f32, [-1, -1, width]), "position_ids": (ov.Type.i64, [-1, -1])}
    return {name: named_input(name, *kind) for name, kind in kinds.items()}


class State:
    """`given` are the inputs that the model's own code reads: the tokens, their positions, and any for images."""

    def __init__(self, given: dict[str, Node] | None = None) -> None:
        given = given or {name: named_input(name, ov.Type.i64, [-1, -1]) for name in ("input_ids", "position_ids")}
        self.tokens, self.positions, *self._others = given.values()
        self.token_types = given.get("token_type_ids")
        self.padding = named_input("attention_mask", ov.Type.i64, [-1, -1])
        self._beams = named_input("beam_idx", ov.Type.i32, [-1])
        self._batch = size_of(self.tokens, [0])
        self._variables: dict[str, Variable] = {}
        self._sinks: list[Node] = []

    def read(self, name: str, sizes: Sequence[int]) -> Node:
        """[batch, *sizes], for each beam's parent. It starts as zeros; an axis of size 0 grows."""
        info = VariableInfo()
        info.data_shape, info.data_type = ov.PartialShape([-1, *(size or -1 for size in sizes)]), ov.Type.f32
        info.variable_id = name
        self._variables[name] = Variable(info)
        empty = ops.broadcast(floats(0.0), ops.concat([self._batch, *(ints([size]) for size in sizes)], 0))
        return ops.gather(ops.read_value(empty, self._variables[name]), self._beams, ints(0))

    def write(self, name: str, value: Node) -> None:
        self._sinks.append(ops.assign(value, self._variables[name]))

    def unpageable_positions(self) -> Node:
        """Zero for padding. The paged mode has no attention_mask, so GenAI refuses it for a graph that reads these."""
        real = tail(self.padding, ops.negative(size_of(self.tokens, [1])), 1)
        return ops.multiply(self.positions, real, name=NOT_PAGED)

    def model(self, logits: Node) -> ov.Model:
        logits.set_names({"logits"})
        inputs = [self.tokens, self.padding, self.positions, *self._others, self._beams]
        model = ov.Model([ops.result(logits)], self._sinks, inputs, "decoder")
        name_nodes(model)
        return model


def stateless(outputs: dict[str, Node], inputs: list[Node]) -> ov.Model:
    for name, output in outputs.items():
        output.set_names({name})
    model = ov.Model(list(outputs.values()), inputs, "encoder")
    name_nodes(model)
    return model


def name_nodes(model: ov.Model) -> None:
    """Replace automatic names, which count every node that the process ever made, by ones that repeat."""
    for number, node in enumerate(model.get_ordered_ops()):
        name = f"{node.get_type_name()}.{number}"
        if _AUTOMATIC.fullmatch(node.get_friendly_name()):
            node.set_friendly_name(name)
        for output in node.outputs():
            if automatic := set(filter(_AUTOMATIC.fullmatch, output.get_names())):
                output.set_names(output.get_names() - automatic or {f"{name}.{output.get_index()}"})
