"""The decoder as a stateful OpenVINO graph, built from the ModelSpec with no tracing."""

import re
from collections.abc import Callable
from typing import Protocol

import openvino as ov
from openvino import opset13 as ops

from qpipe.arch.spec import ModelSpec, Module
from qpipe.checkpoint.tensors import Array
from qpipe.quantization.grid import Quantized
from qpipe.quantization.store import ACTIVATION_LEVELS
from qpipe.targets.openvino.attention import Attention
from qpipe.targets.openvino.constants import Constants, Node, floats, ints

_AUTOMATIC = re.compile(r"[A-Z]\w*_\d+(\.\d+)?")
_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "silu": ops.swish,
    "swish": ops.swish,
    "gelu": lambda node: ops.gelu(node, "erf"),
    "gelu_new": lambda node: ops.gelu(node, "tanh"),
    "gelu_pytorch_tanh": lambda node: ops.gelu(node, "tanh"),
    "relu": ops.relu,
}


class Tensors(Protocol):
    spec: ModelSpec

    def tensor(self, name: str) -> Quantized | Array: ...

    def stored(self, name: str) -> Array | None: ...


class Decoder:
    """`model` is the graph. It reads the mapped files through this object, which must outlive it.

    A linear layer's MatMul has its module's name, and a constant its tensor's.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self._constants, spec = tensors, Constants(), tensors.spec
        self._attention = Attention(spec)
        self._matrices: dict[str, Node] = {}
        self._rounded: dict[tuple[str, bytes], Node] = {}
        hidden = ops.gather(self._matrix(spec.embedding), ops.convert(self._attention.input_ids, ov.Type.i32), ints(0))
        hidden.set_friendly_name(spec.names.embedding)
        for index in range(spec.num_layers):
            hidden = self._block(index, hidden)
        # GenAI cuts the logits down to the last token only if the graph ends in this product.
        logits = ops.matmul(self._norm(spec.final_norm, hidden), self._matrix(spec.head), False, True)
        logits.set_friendly_name(spec.names.head)
        logits.output(0).set_names({"logits"})
        self.model = ov.Model([ops.result(logits)], self._attention.sinks, self._attention.inputs, "decoder")
        # GPUs and NPUs run in FP16: this has them scale activations down around the products, against overflow.
        self.model.set_rt_info("8.0", ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
        name_nodes(self.model)

    def _block(self, index: int, hidden: Node) -> Node:
        spec = self._tensors.spec
        modules = spec.block(index)
        normed = self._norm(modules["attention_norm"], hidden)
        attended = self._attention(index, *(self._linear(modules[role], normed) for role in ("query", "key", "value")))
        hidden = ops.add(hidden, self._linear(modules["attention_out"], attended))
        normed = self._norm(modules["mlp_norm"], hidden)
        gate = _ACTIVATIONS[spec.activation](self._linear(modules["gate"], normed))
        return ops.add(hidden, self._linear(modules["down"], ops.multiply(gate, self._linear(modules["up"], normed))))

    def _norm(self, module: Module, hidden: Node) -> Node:
        mean_square = ops.reduce_mean(ops.power(hidden, floats(2.0, 3)), ints([-1]), True)
        root = ops.sqrt(ops.add(mean_square, floats(self._tensors.spec.norm_eps, 3)))
        return ops.multiply(self._vector(module.weight), ops.multiply(hidden, ops.divide(floats(1.0, 3), root)))

    def _linear(self, module: Module, inputs: Node) -> Node:
        if (scale := self._tensors.stored(f"{module.name}.input_scale")) is not None:
            inputs = self._once(inputs, scale, lambda node: ops.multiply(node, floats(scale, 3)))
        if (ends := self._tensors.stored(f"{module.name}.input_range")) is not None:
            limits = [floats(float(end)) for end in (*ends, *ends)]
            inputs = self._once(inputs, ends, lambda node: ops.fake_quantize(node, *limits, ACTIVATION_LEVELS))
        product = ops.matmul(inputs, self._matrix(module, integer_product=ends is not None), False, True)
        product.set_friendly_name(module.name)
        return ops.add(product, self._vector(module.bias)) if module.has_bias else product

    def _once(self, inputs: Node, values: Array, make: Callable[[Node], Node]) -> Node:
        """Layers that read one tensor through equal scales or ranges share the node."""
        key = (inputs.get_name(), values.tobytes())
        if key not in self._rounded:
            self._rounded[key] = make(inputs)
        return self._rounded[key]

    def _matrix(self, module: Module, integer_product: bool = False) -> Node:
        """A tied head and its embedding share one constant."""
        if module.name not in self._matrices:
            weight = self._tensors.tensor(module.weight)
            self._matrices[module.name] = self._constants.matrix(weight, module.weight, integer_product)
        return self._matrices[module.name]

    def _vector(self, name: str) -> Node:
        vector = self._tensors.tensor(name)
        assert not isinstance(vector, Quantized)
        return self._constants.float_tensor(vector, name, [1, 1, len(vector)])


def name_nodes(model: Node) -> None:
    """Replace automatic names, which count every node that the process ever made, by ones that repeat."""
    for number, node in enumerate(model.get_ordered_ops()):
        name = f"{node.get_type_name()}.{number}"
        if _AUTOMATIC.fullmatch(node.get_friendly_name()):
            node.set_friendly_name(name)
        for output in node.outputs():
            if automatic := set(filter(_AUTOMATIC.fullmatch, output.get_names())):
                output.set_names(output.get_names() - automatic or {f"{name}.{output.get_index()}"})
