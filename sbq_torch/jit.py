"""How per-step code is compiled. Numba's disk cache stays off: it runs stale code after an edit in another file."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])


def inline(function: Function) -> Function:
    """Mark a function for compiled callers, which inline it. Called from Python, it runs as plain Python."""
    return register_jitable(forceinline=True, error_model="numpy", no_cfunc_wrapper=True)(function)


def native(function: Function) -> Function:
    """Compile a function that Python calls too. It takes longer to compile than `inline`."""
    return numba.njit(forceinline=True, error_model="numpy", no_cfunc_wrapper=True, nogil=True)(function)


@intrinsic
def borrow(_typing: Any, value: Any) -> Any:
    """Return arrays, or nested tuples of them, without their reference counts.

    Counting costs two atomic operations per array per call, which is most of a tabular step. Use this only on
    the arguments of a `native` function, whose caller keeps them alive, and never return the result.
    """

    def strip(context: Any, builder: Any, kind: Any, item: Any) -> Any:
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, item)
            array.meminfo = cgutils.get_null_value(array.meminfo.type)
            return array._getvalue()
        if isinstance(kind, types.BaseTuple):
            for position, member in enumerate(kind):
                stripped = strip(context, builder, member, builder.extract_value(item, position))
                item = builder.insert_value(item, stripped, position)
        elif context.enable_nrt:
            context.nrt.incref(builder, kind, item)
        return item

    return value(value), lambda context, builder, _signature, args: strip(context, builder, value, args[0])
