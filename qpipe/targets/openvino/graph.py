"""A mapped model as a stateful graph, built from its ModelSpec with no tracing."""

from collections.abc import Callable

import openvino as ov
from openvino import opset13 as ops

from qpipe.formats import Quantized
from qpipe.model.mapped.rope import alibi_slopes
from qpipe.model.mapped.spec import Module
from qpipe.model.mapped.wiring import Branch, readers_by_norm
from qpipe.model.mixing import Mask
from qpipe.solver.store import QuantizedModel
from qpipe.targets.openvino.attention import Attention
from qpipe.targets.openvino.constants import Node, floats, ints
from qpipe.targets.openvino.experts import Routing
from qpipe.targets.openvino.layers import Layers
from qpipe.targets.openvino.rotary import Rotary
from qpipe.targets.openvino.state import State, embedded_inputs, named_input, stateless

_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "silu": ops.swish,
    "gelu": lambda node: ops.gelu(node, "erf"),
    "gelu_tanh": lambda node: ops.gelu(node, "tanh"),
    "relu": ops.relu,
}


class Decoder:
    """`model` is the graph. It reads the mapped files through this object, which must outlive it."""

    def __init__(self, tensors: QuantizedModel, stacks_experts: bool = True, takes_ids: bool = True) -> None:
        self._tensors, self._layers, spec = tensors, Layers(tensors, stacks_experts), tensors.spec
        self._state = State(None if takes_ids else embedded_inputs(spec.hidden_size))
        slopes = alibi_slopes(spec.num_heads) * spec.alibi_scale
        self._attention = Attention(self._state, slopes if spec.positions == "alibi" else None)
        self._rotary = Rotary(spec, self._state.positions)
        hidden = self._enter(self._embedded(self._state.tokens) if takes_ids else self._state.tokens)
        for index in range(spec.num_layers):
            modules = spec.block(index)
            for step in spec.steps(index):
                normed = {role: self._norm(modules[role], hidden) for role in readers_by_norm(step)}
                for branch in step:
                    hidden = ops.add(hidden, self._branch(index, branch, normed[branch.norm]))
        # GenAI cuts the logits down to the last token only if the graph ends in this product, a bias or a cap.
        logits = ops.matmul(self._norm(spec.final_norm, hidden), self._layers.matrix(spec.head.weight), False, True)
        logits.set_friendly_name(spec.ends["head"].name)
        if spec.head.has_bias:
            logits = ops.add(logits, self._vector(spec.head.bias))
        if spec.logit_cap:
            logits = ops.multiply(ops.tanh(ops.divide(logits, floats(spec.logit_cap))), floats(spec.logit_cap))
        self.model = self._state.model(logits.output(0))

    @property
    def angle_products(self) -> list[str]:
        return self._rotary.angle_products

    def embeddings(self) -> ov.Model:
        """The graph that comes before one that takes no ids."""
        ids = named_input("input", ov.Type.i64, [-1, -1])
        return stateless({"inputs_embeds": self._embedded(ids).output(0)}, [ids])

    def _rows(self, module: Module, numbers: Node) -> Node:
        found = self._layers.rows(module.weight, numbers)
        found.set_friendly_name(module.name)
        return found

    def _embedded(self, ids: Node) -> Node:
        spec = self._tensors.spec
        rows = self._rows(spec.embedding, ids)
        return rows if spec.embedding_scale == 1 else ops.multiply(rows, floats(spec.embedding_scale, 3))

    def _enter(self, hidden: Node) -> Node:
        spec, ends = self._tensors.spec, self._tensors.spec.ends
        if "positions" in ends:
            positions = ops.add(self._state.positions, ints(spec.position_offset))
            hidden = ops.add(hidden, self._rows(ends["positions"], positions))
        return self._norm(ends.get("embedding_norm"), hidden)

    def _branch(self, index: int, branch: Branch, normed: Node) -> Node:
        spec = self._tensors.spec
        modules = spec.block(index)
        parts = [self._linear(modules[role], normed) for role in branch.readers]
        if branch.experts:
            written = self._mix(index, branch, normed, parts[0])
        else:
            inner = self._attend(index, parts) if branch.attends else self._activate(branch, parts)
            written = self._linear(modules[branch.writer], inner)
        return self._norm(modules.get(branch.post_norm or ""), written)

    def _mix(self, index: int, branch: Branch, normed: Node, scores: Node) -> Node:
        spec = self._tensors.spec
        chances = ops.softmax(ops.reshape(scores, ints([-1, spec.num_experts]), False), -1)
        shares, picks = ops.topk(chances, ints(spec.experts_per_token), -1, "max", "value", "i32").outputs()
        if spec.normed_routing:
            shares = ops.divide(shares, ops.reduce_sum(shares, ints([-1]), True))
        routing, modules = Routing(picks, spec.num_experts), spec.block(index)

        def product(roles: tuple[str, ...], rows: Node) -> Node:
            return self._layers.experts_product([modules[role].name for role in roles], rows, routing)

        *readers, writers = zip(*((*own.readers, own.writer) for own in branch.experts), strict=True)
        rows = routing.dispatch(ops.reshape(normed, ints([-1, spec.hidden_size]), False))
        inner = self._activate(branch.experts[0], [product(roles, rows) for roles in readers])
        return ops.reshape(routing.combine(product(writers, inner), shares), ops.shape_of(normed), False)

    def _attend(self, index: int, parts: list[Node]) -> Node:
        spec, swap = self._tensors.spec, [0, 2, 1, 3]
        layer, modules, counts = spec.layers[index], spec.block(index), (spec.num_heads, *[spec.num_kv_heads] * 2)
        query, key, value = (
            ops.reshape(part, ints([0, 0, count, spec.head_dim]), True)
            for part, count in zip(self._split(parts[0]) if len(parts) == 1 else parts, counts, strict=True)
        )
        query, key = self._norm(modules.get("query_norm"), query), self._norm(modules.get("key_norm"), key)
        query, key, value = (ops.transpose(part, ints(swap)) for part in (query, key, value))
        parts = [self._rotary(query, layer.rope), self._rotary(key, layer.rope), value]
        attended = self._attention(parts, layer.attention_scale, Mask(layer.window), spec.attention_cap)
        return ops.reshape(ops.transpose(attended, ints(swap)), ints([0, 0, spec.num_heads * spec.head_dim]), True)

    def _split(self, fused: Node) -> list[Node]:
        """A fused projection -> query, key and value."""
        widths, groups = self._tensors.spec.qkv_widths, self._tensors.spec.qkv_groups
        if groups > 1:
            fused = ops.reshape(fused, ints([0, 0, groups, sum(widths.values())]), True)
        runs = ops.variadic_split(fused, ints(-1), ints(list(widths.values())))
        return [runs.output(list(widths).index(part)) for part in "qkv"]

    def _activate(self, branch: Branch, parts: list[Node]) -> Node:
        if branch.readers == ("gate_up",):
            parts = ops.split(parts[0], ints(-1), 2).outputs()
        active = _ACTIVATIONS[self._tensors.spec.activation](parts[0])
        return ops.multiply(active, parts[1]) if len(parts) == 2 else active

    def _norm(self, module: Module | None, hidden: Node) -> Node:
        spec = self._tensors.spec
        if module is None:
            return hidden
        if spec.norm == "layer":
            standard = ops.mvn(hidden, ints([-1]), True, spec.norm_eps, "inside_sqrt")
            return ops.add(ops.multiply(self._vector(module.weight), standard), self._vector(module.bias))
        mean_square = ops.reduce_mean(ops.power(hidden, floats(2.0, 3)), ints([-1]), True)
        root = ops.sqrt(ops.add(mean_square, floats(spec.norm_eps, 3)))
        return ops.multiply(self._vector(module.weight), ops.multiply(hidden, ops.divide(floats(1.0, 3), root)))

    def _linear(self, module: Module, inputs: Node) -> Node:
        product = self._layers.product(module.name, inputs)
        return ops.add(product, self._vector(module.bias)) if module.has_bias else product

    def _vector(self, name: str) -> Node:
        vector = self._tensors.tensor(name)
        assert not isinstance(vector, Quantized)
        return self._layers.constants.float_tensor(vector, name, [1, 1, len(vector)])
