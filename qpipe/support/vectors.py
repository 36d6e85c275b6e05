"""Functions for Numba's loops that are written in LLVM's vector instructions, so that their sums stay in registers."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

INT, SHORT, FLOAT = ir.IntType(32), ir.IntType(16), ir.FloatType()


class Code:
    """Writes instructions. Those that it lacks are `builder`'s."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def named(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [own.type for own in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}"), arguments)

    def at(self, pointer: Any, offset: Any, times: int = 1) -> Any:
        offset = cgutils.intp_t(offset) if isinstance(offset, int) else offset
        return self.gep(pointer, [self.mul(offset, offset.type(times))])

    def read(self, kind: Any, pointer: Any, offset: int = 0) -> Any:
        return self.load(self.bitcast(self.at(pointer, offset), kind.as_pointer()), align=4)

    def write(self, value: Any, pointer: Any, offset: int = 0) -> None:
        self.store(value, self.bitcast(self.at(pointer, offset), value.type.as_pointer()), align=4)

    def repeated(self, kind: Any, pointer: Any, offset: int = 0) -> Any:
        """A vector of the four bytes at that place."""
        own, count = (
            self.read(ir.VectorType(INT, 1), pointer, offset),
            kind.count // (2 if kind.element == SHORT else 1),
        )
        return self.bitcast(self.shuffle_vector(own, own, ir.VectorType(INT, count)(None)), kind)

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)

    @classmethod
    def compiled(cls, write: Callable[..., None]) -> Any:
        """The result takes a tuple of `write`'s arguments. An array arrives as a pointer to its first entry."""

        def typed(_: Any, arguments: Any) -> Any:
            def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
                found = [
                    context.make_array(kind)(context, builder, own).data if isinstance(kind, numba.types.Array) else own
                    for kind, own in zip(arguments, cgutils.unpack_tuple(builder, values[0]), strict=True)
                ]
                write(cls(builder), *found)

            return numba.void(arguments), emit

        return intrinsic(typed)
