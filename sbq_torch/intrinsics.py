"""Low-level hints and instructions that Numba does not offer. They work in compiled code only."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic


@intrinsic
def assume(_typing: Any, condition: Any) -> Any:
    """Promise the optimiser that something is true. Given a length, it unrolls the short loops of a step."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        builder.assume(*arguments)
        return context.get_dummy_value()

    return types.none(condition), emit


@intrinsic
def count_ones(_typing: Any, word: Any) -> Any:
    return word(word), lambda _context, builder, _signature, arguments: builder.ctpop(*arguments)


@intrinsic
def prefetch(_typing: Any, array: Any) -> Any:
    """Start loading both ends of a short array into the cache."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        view, small = context.make_array(array)(context, builder, *arguments), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, small, small, small])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for place in (view.data, builder.gep(view.data, [builder.sub(view.nitems, view.nitems.type(1))])):
            builder.call(function, [builder.bitcast(place, cgutils.voidptr_t), small(0), small(3), small(1)])
        return context.get_dummy_value()

    return types.none(array), emit


@intrinsic
def call_back(_typing: Any, address: Any) -> Any:
    """Call a `ctypes.CFUNCTYPE(c_int64)` at an address."""
    pointer = ir.FunctionType(ir.IntType(64), []).as_pointer()
    return types.int64(address), lambda _context, builder, _, args: builder.call(builder.inttoptr(*args, pointer), [])
