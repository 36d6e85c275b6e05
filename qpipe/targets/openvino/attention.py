"""Positions, masks and the KV cache, in the exact subgraph shapes that OpenVINO recognises.

The CPU plugin fuses these shapes, and GenAI's paged mode rewrites them. That mode moves tokens to the batch axis
and throws the mask away, so positions come from `position_ids` alone and nothing sits between the cache and the
attention but the repeat of grouped heads.
"""

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.op.util import Variable, VariableInfo

from qpipe.arch.rope import frequencies
from qpipe.arch.spec import ModelSpec
from qpipe.targets.openvino.constants import Node, floats, ints

_END = np.iinfo(np.int64).max
_HIDDEN = float(np.finfo(np.float16).min)  # finite in every inference precision


def _input(name: str, kind: Node, rank: int) -> Node:
    node = ops.parameter([-1] * rank, kind, name=name)
    node.output(0).set_names({name})
    return node


def _size(node: Node, axis: int | list[int]) -> Node:
    return ops.gather(ops.shape_of(node), ints(axis), ints(0))


class Attention:
    """The model's inputs, and what all of its attention layers share."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.input_ids = _input("input_ids", ov.Type.i64, 2)
        self._padding = _input("attention_mask", ov.Type.i64, 2)
        self._positions = _input("position_ids", ov.Type.i64, 2)
        self._beams = _input("beam_idx", ov.Type.i32, 1)
        self.inputs = [self.input_ids, self._padding, self._positions, self._beams]
        self.sinks: list[Node] = []
        self._batch = _size(self.input_ids, [0])
        self._cos, self._sin = self._angles()
        self._masks: dict[int | None, Node] = {}

    def __call__(self, index: int, query: Node, key: Node, value: Node) -> Node:
        """Projections [batch, tokens, heads * size] -> the attended values, shaped as the queries."""
        spec, window = self._spec, self._spec.windows[index]
        query = self._rotated(self._heads(query, spec.num_heads))
        keys = self._cached(self._rotated(self._heads(key, spec.num_kv_heads)), index, "key")
        values = self._cached(self._heads(value, spec.num_kv_heads), index, "value")
        if window not in self._masks:
            self._masks[window] = self._mask(window)
        attended = ops.scaled_dot_product_attention(
            query, keys, values, self._masks[window], floats(spec.head_dim**-0.5), causal=False
        )
        merged = ints([0, 0, spec.num_heads * spec.head_dim])
        return ops.reshape(ops.transpose(attended, ints([0, 2, 1, 3])), merged, True)

    def _heads(self, node: Node, count: int) -> Node:
        return ops.transpose(ops.reshape(node, ints([0, 0, count, self._spec.head_dim]), True), ints([0, 2, 1, 3]))

    def _angles(self) -> tuple[Node, Node]:
        """Cosines and sines, [batch, 1, tokens, size]."""
        rope = frequencies(self._spec.rope, self._spec.head_dim)
        inverse = floats(rope.inverse.reshape(1, -1, 1))
        if rope.long_inverse is not None:
            is_long = ops.greater_equal(ops.reduce_max(self._positions, ints([0, 1])), ints(rope.switch_at))
            inverse = ops.select(is_long, floats(rope.long_inverse.reshape(1, -1, 1)), inverse)
        positions = ops.convert(ops.unsqueeze(self._positions, ints(1)), ov.Type.f32)
        product = ops.matmul(inverse, positions, False, False)
        product.set_friendly_name(self._spec.names.rotary)
        half = ops.transpose(product, ints([0, 2, 1]))
        angles = ops.concat([half, half], -1)
        waves = [ops.cos(angles), ops.sin(angles)]
        if rope.gain != 1:
            waves = [ops.multiply(wave, floats(rope.gain, 3)) for wave in waves]
        return ops.unsqueeze(waves[0], ints(1)), ops.unsqueeze(waves[1], ints(1))

    def _rotated(self, heads: Node) -> Node:
        half = self._spec.head_dim // 2
        first, second = (
            ops.slice(heads, ints([a]), ints([b]), ints([1]), ints([3])) for a, b in ((0, half), (half, _END))
        )
        turned = ops.concat([ops.multiply(second, floats(-1.0)), first], -1)
        return ops.add(ops.multiply(heads, self._cos), ops.multiply(turned, self._sin))

    def _cached(self, new: Node, index: int, kind: str) -> Node:
        """Append to the layer's state, and repeat each head for the queries that share it."""
        heads, kv_heads, size = self._spec.num_heads, self._spec.num_kv_heads, self._spec.head_dim
        info = VariableInfo()
        info.data_shape, info.data_type = ov.PartialShape([-1, kv_heads, -1, size]), ov.Type.f32
        info.variable_id = f"past_key_values.{index}.{kind}present.{index}.{kind}"  # the NPU plugin parses this name
        variable = Variable(info)
        empty = ops.broadcast(floats(0.0), ops.concat([self._batch, ints([kv_heads]), ints([0]), ints([size])], 0))
        past = ops.gather(ops.read_value(empty, variable), self._beams, ints(0))
        whole = ops.concat([past, new], -2)
        self.sinks.append(ops.assign(whole, variable))
        if heads == kv_heads:
            return whole
        copies = ints([1, 1, heads // kv_heads, 1, 1])
        repeated = ops.broadcast(ops.unsqueeze(whole, ints(2)), copies, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(repeated, ints([0, heads, -1, size]), True)

    def _mask(self, window: int | None) -> Node:
        """[batch, 1, new tokens, all tokens], to be added to the scores."""
        total, new = _size(self._padding, 1), _size(self.input_ids, 1)
        keys = ops.unsqueeze(ops.range(ints(0), total, ints(1), ov.Type.i64), ints([0, 1, 2]))
        queries = ops.unsqueeze(ops.range(ops.subtract(total, new), total, ints(1), ov.Type.i64), ints([0, 1, 3]))
        causal = ops.less_equal(keys, queries)
        real = ops.unsqueeze(ops.not_equal(self._padding, ints(0)), ints([1, 2]))
        if window is None:
            return ops.select(ops.logical_and(causal, real), floats(0.0), floats(_HIDDEN))
        # The paged mode keeps a window only from this very chain: Greater, four BitwiseAnds, Broadcast, Select.
        always = ops.constant(np.array(True))
        near = ops.bitwise_and(always, ops.greater(keys, ops.add(queries, ints(-window))))
        seen = ops.bitwise_and(ops.bitwise_and(always, ops.bitwise_and(near, causal)), real)
        return ops.select(ops.broadcast(seen, ops.shape_of(seen)), floats(0.0), floats(_HIDDEN))
