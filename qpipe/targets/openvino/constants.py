"""Weights as graph constants, in the shapes that the plugins keep packed. They share the mapped files' memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.op import Constant
from openvino.utils.postponed_constant import make_postponed_constant

from qpipe.checkpoint.tensors import Array
from qpipe.formats import Fp4Format, Quantized
from qpipe.formats.integer import as_integers, pack_nibbles

Node = Any  # a node, or one of its outputs
Part = Callable[[Any], Array]  # of a weight

_FLOAT_TYPES = {"uint16": ov.Type.bf16, "float16": ov.Type.f16, "float32": ov.Type.f32}
CODE_TYPES = {(4, True): ov.Type.i4, (4, False): ov.Type.u4, (8, True): ov.Type.i8, (8, False): ov.Type.u8}


def ints(values: int | Sequence[int]) -> Node:
    return ops.constant(np.array(values, np.int64))


def floats(values: float | Array, rank: int = 0) -> Node:
    """A small float32 constant, with leading ones up to `rank`."""
    return ops.constant(np.array(values, np.float32, ndmin=rank))


def output_of(node: Node) -> Node:
    return node if isinstance(node, ov.Output) else node.output(0)


def key_of(node: Node) -> tuple[str, int]:
    return output_of(node).get_node().get_name(), output_of(node).get_index()


def rank_of(node: Node) -> int:
    return len(output_of(node).get_partial_shape())


def static_size(node: Node, axis: int) -> int:
    return output_of(node).get_partial_shape()[axis].get_length()


def size_of(node: Node, axis: int | list[int]) -> Node:
    return ops.gather(ops.shape_of(node), ints(axis), ints(0))


def tail(node: Node, start: Node, axis: int) -> Node:
    return ops.slice(node, start, ints([2**62]), ints([1]), ints([axis]))


def repeated_heads(node: Node, heads: int, axis: int) -> Node:
    """Each of its heads, once for every one of the `heads` that share it."""
    copies = heads // static_size(node, axis)
    return ops.gather(node, ints([head // copies for head in range(heads)]), ints(axis)) if copies > 1 else node


def redirect(old: Node, new: Node) -> None:
    """What reads `old` reads `new`, which keeps its own names."""
    for reader in old.output(0).get_target_inputs():
        reader.replace_source_output(output_of(new))


class Constants:
    """Makes the large constants, and keeps the arrays behind them alive for as long as the graph is used."""

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def float_tensor(self, array: Array, name: str, shape: Sequence[int] | None = None) -> Node:
        """A tensor in its stored type, read as float32."""
        node = self._shared(array, shape or array.shape, _FLOAT_TYPES[array.dtype.name], name)
        return _widened(node, is_large=shape is None)

    def matrix(self, weight: Quantized | Array, name: str, integer_product: bool = False) -> Node:
        """[outputs, inputs], read as float32.

        With FP16 scales the plugins widen the codes inside the product; with float32 ones behind a
        FakeQuantize (`integer_product`) they multiply in integers.
        """
        if not isinstance(weight, Quantized):
            return self.float_tensor(weight, name)
        if integer_product:
            weight = replace(weight, scales=weight.scales.astype(np.float32))

        def constant(part: Part, shape: list[int], kind: Any, suffix: str) -> Node:
            return self._shared(_packed(part(weight), shape, kind), shape, kind, name + suffix)

        return _dequantized(weight, [], constant)

    def stack(self, read: Callable[[str], Quantized | Array], names: Sequence[str]) -> Node:
        """[experts, outputs, inputs]. The matrices are joined only while the graph is saved, one stack at a time."""
        first = read(names[0])

        def constant(part: Part, shape: list[int], kind: Any, suffix: str) -> Node:
            def joined() -> ov.Tensor:
                tensor, like = ov.Tensor(kind, ov.Shape(shape)), part(read(names[0]))
                values = np.empty((len(names), *like.shape), like.dtype)
                for at, name in enumerate(names):
                    values[at] = part(read(name))
                tensor.data.reshape(-1).view(np.uint8)[:] = _packed(values, shape, kind).reshape(-1).view(np.uint8)
                return tensor

            self._kept.append(make_postponed_constant(kind, ov.Shape(shape), joined, names[0] + suffix))
            return self._kept[-1]

        if isinstance(first, Quantized):
            return _dequantized(first, [len(names)], constant)
        return _widened(constant(lambda own: own, [len(names), *first.shape], _FLOAT_TYPES[first.dtype.name], ""), True)

    def _shared(self, array: Array, shape: Sequence[int], kind: Any, name: str) -> Node:
        # The binding asks for a writable array but only reads, so it is handed the same memory with that flag.
        address = {"data": (array.ctypes.data, False), "shape": (array.nbytes,), "typestr": "|u1", "version": 3}
        view = np.asarray(type("Memory", (), {"__array_interface__": address})())
        self._kept += [array, view]
        node = Constant(ov.Tensor(view, ov.Shape(list(shape)), kind), shared_memory=True)
        node.set_friendly_name(name)
        return node


def _widened(node: Node, is_large: bool) -> Node:
    if node.get_element_type() == ov.Type.f32:
        return node
    widened = ops.convert(node, ov.Type.f32)
    if is_large:
        widened.get_rt_info()["decompression_0"] = ""  # or loading would make a float32 copy
    return widened


def _packed(values: Array, shape: list[int], kind: Any) -> Array:
    """Codes come packed, and zero points do not."""
    return pack_nibbles(values) if kind.bitwidth == 4 and shape[-1] == 1 else values


def _dequantized(weight: Quantized, stack: list[int], constant: Callable[[Part, list[int], Any, str], Node]) -> Node:
    if isinstance(weight.format, Fp4Format):
        return _from_fp4(weight, stack, constant)
    (outputs, inputs), fmt, groups = weight.shape, as_integers(weight.format), weight.scales.shape[1]
    leading = [*stack, outputs] if groups == 1 else [*stack, outputs, groups]
    code_type, scale_type = CODE_TYPES[fmt.bits, fmt.symmetric], _FLOAT_TYPES[weight.scales.dtype.name]
    node = ops.convert(constant(attrgetter("codes"), [*leading, inputs // groups], code_type, ""), scale_type)
    if weight.zeros is not None:
        zeros = constant(attrgetter("zeros"), [*leading, 1], code_type, "/zero_point")
        node = ops.subtract(node, ops.convert(zeros, scale_type))
    node = ops.multiply(node, constant(attrgetter("scales"), [*leading, 1], scale_type, "/scale"))
    if groups > 1:
        node = ops.reshape(node, ints([*stack, outputs, inputs]), False)
    return node if scale_type == ov.Type.f32 else ops.convert(node, ov.Type.f32)


def _from_fp4(weight: Quantized, stack: list[int], constant: Callable[[Part, list[int], Any, str], Node]) -> Node:
    (outputs, inputs), groups = weight.shape, weight.scales.shape[1]
    leading, scale_type = [*stack, outputs, groups], ov.Type.f8e8m0 if weight.zeros is None else ov.Type.f8e4m3
    codes = ops.convert(constant(attrgetter("codes"), [*leading, inputs // groups], ov.Type.f4e2m1, ""), ov.Type.f32)
    scales = ops.convert(constant(attrgetter("scales"), [*leading, 1], scale_type, "/scale"), ov.Type.f32)
    if weight.zeros is not None:
        scales = ops.multiply(
            scales, constant(lambda own: own.zeros[0], [*stack, 1, 1, 1], ov.Type.f32, "/global_scale")
        )
    return ops.reshape(ops.multiply(codes, scales), ints([*stack, outputs, inputs]), False)
