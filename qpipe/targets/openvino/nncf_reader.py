"""Reads codes, scales and input transforms back out of a graph that NNCF has rewritten."""

from typing import Any

import numpy as np
import openvino as ov

from qpipe.arch.spec import Module
from qpipe.checkpoint.tensors import Array, to_float32
from qpipe.errors import QpipeError, failure
from qpipe.quantization.grid import PER_ROW, Grid, Quantized, unpack
from qpipe.quantization.store import ACTIVATION_LEVELS
from qpipe.targets.openvino.constants import CODE_TYPES
from qpipe.targets.openvino.structure import producer

_GRID_OF = {kind.get_type_name(): key for key, kind in CODE_TYPES.items()}


def _beneath(node: Any) -> Any:
    """The node under any change of type or shape."""
    while node.get_type_name() in ("Convert", "Reshape"):
        node = producer(node)
    return node


def _bytes(constant: Any) -> Array:
    return np.ascontiguousarray(constant.data).reshape(-1).view(np.uint8)


def _values(node: Any) -> Array:
    constant = _beneath(node)
    kind, shape = constant.get_element_type(), list(constant.shape)
    if kind == ov.Type.bf16:
        return to_float32(_bytes(constant).view(np.uint16)).reshape(shape)
    if kind.get_type_name() in _GRID_OF:
        return unpack(_bytes(constant), Grid(*_GRID_OF[kind.get_type_name()]))[: int(np.prod(shape))].reshape(shape)
    return np.array(constant.data)


def _unreadable(module: Module, what: str) -> QpipeError:
    cause = f"NNCF left {what} at {module.name}, which qpipe cannot store."
    return failure(cause, "install the NNCF release in qpipe's lock file, or use another quant.method.")


class GraphReader:
    def __init__(self, graph: Any) -> None:
        self._nodes = {node.get_friendly_name(): node for node in graph.get_ops()}

    def vector(self, name: str) -> Array:
        return _values(self._nodes[name]).astype(np.float32).reshape(-1)

    def bias(self, module: Module) -> Array:
        (port,) = self._nodes[module.name].output(0).get_target_inputs()
        return _values(producer(port.get_node(), 1)).astype(np.float32).reshape(-1)

    def weight(self, module: Module) -> Quantized | Array:
        """Constant -> [Subtract zero point] -> Multiply by scale, or a float constant."""
        node = _beneath(producer(self._nodes[module.name], 0 if module.role == "embedding" else 1))
        if node.get_type_name() == "Constant":
            return _values(node).astype(np.float32)
        if node.get_type_name() != "Multiply":
            raise _unreadable(module, f"a {node.get_type_name()}")
        outputs, inputs = module.shape
        scales, zeros = _values(producer(node, 1)).reshape(outputs, -1), None
        codes = _beneath(producer(node))
        if codes.get_type_name() == "Subtract":
            zeros, codes = _values(producer(codes, 1)).reshape(outputs, -1), _beneath(producer(codes))
        bits, symmetric = _GRID_OF[codes.get_element_type().get_type_name()]
        if symmetric and zeros is not None and zeros.any():
            raise _unreadable(module, "signed codes with a zero point")
        grid = Grid(bits, symmetric, PER_ROW if scales.shape[1] == 1 else inputs // scales.shape[1])
        kept_zeros = None if symmetric or zeros is None else zeros.astype(np.uint8)
        return Quantized(grid, _bytes(codes).reshape(outputs, -1), scales, kept_zeros)

    def input_transforms(self, module: Module) -> dict[str, Array]:
        """[Multiply by a constant] -> [FakeQuantize] in front of a linear layer."""
        found: dict[str, Array] = {}
        node = producer(self._nodes[module.name])
        if node.get_type_name() == "FakeQuantize":
            ends = [_values(producer(node, port)) for port in (1, 2)]
            if ends[0].size != 1 or node.get_attributes()["levels"] != ACTIVATION_LEVELS:
                raise _unreadable(module, "an activation grid of another kind")
            found["input_range"] = np.array([end.item() for end in ends], np.float32)
            node = producer(node)
        # qpipe's own products have a constant first (a norm's gain) or none; NNCF's have it second.
        is_product = module.role != "embedding" and node.get_type_name() == "Multiply"
        if is_product and _beneath(producer(node, 1)).get_type_name() == "Constant":
            found["input_scale"] = _values(producer(node, 1)).astype(np.float32).reshape(-1)
        return found
