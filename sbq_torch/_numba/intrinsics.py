"""Low-level hints and instructions that Numba does not offer. Each has a plain Python twin, for NUMBA_DISABLE_JIT."""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def _intrinsic(in_python: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda definition: in_python if numba.config.DISABLE_JIT else intrinsic(definition)


@_intrinsic(lambda _condition: None)
def assume(_typing: Any, condition: Any) -> Any:
    """Promise the optimiser that something is true. Given a length, it unrolls the short loops of a step."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        builder.assume(*arguments)
        return context.get_dummy_value()

    return types.none(condition), emit


@_intrinsic(lambda word: int(word).bit_count())
def count_ones(_typing: Any, word: Any) -> Any:
    return word(word), lambda _context, builder, _signature, arguments: builder.ctpop(*arguments)


@_intrinsic(lambda _array: None)
def prefetch(_typing: Any, array: Any) -> Any:
    """Start loading both ends of a short array into the cache."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        view, small = context.make_array(array)(context, builder, *arguments), ir.IntType(32)
        pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, small, small, small])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        for place in (view.data, builder.gep(view.data, [builder.sub(view.nitems, view.nitems.type(1))])):
            builder.call(function, [builder.bitcast(place, pointer), small(0), small(3), small(1)])
        return context.get_dummy_value()

    return types.none(array), emit


@_intrinsic(lambda address: ctypes.CFUNCTYPE(ctypes.c_int64)(address)())
def call_back(_typing: Any, address: Any) -> Any:
    """Call a `ctypes.CFUNCTYPE(c_int64)` at an address."""
    pointer = ir.FunctionType(ir.IntType(64), []).as_pointer()
    return types.int64(address), lambda _context, builder, _, args: builder.call(builder.inttoptr(*args, pointer), [])
