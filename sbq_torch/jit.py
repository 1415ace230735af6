"""How per-step code is compiled: small `inline` functions, joined and optimised once in a `native` entry point.

With NUMBA_DISABLE_JIT=1 all of it runs as plain Python, so a debugger can step through it.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import numba.extending
import numpy as np

from ._numba.digest import cache_name
from ._numba.internals import CALLABLE, cache_on_disk, make_callable
from ._numba.intrinsics import assume, call_back, count_ones, prefetch
from ._numba.packing import Packed

__all__ = ["Packed", "assume", "call_back", "count_ones", "inline", "native", "outline", "prefetch", "record_type"]

Function = TypeVar("Function", bound=Callable[..., Any])
# Casts for compiled code. An unsigned index skips the check for a negative one.
signed: Any = np.int64
unsigned: Any = np.uint64

_target: Any = None  # each entry point has its own
_FORWARDS: tuple[Any, ...] = (  # by number of arguments, since *arguments would slow every call
    lambda a: _target(a),
    lambda a, b: _target(a, b),
    lambda a, b, c: _target(a, b, c),
    lambda a, b, c, d: _target(a, b, c, d),
)
_compile = numba.njit(error_model="numpy", no_cfunc_wrapper=True, nogil=True)


def inline(function: Function) -> Function:
    """Let compiled code call a function, with positional arguments. Called from Python, it runs as plain Python."""
    return make_callable(function, always_inline=True)


def outline(function: Function) -> Function:
    """Like `inline`, but free to stay a call: for large or rarely run code."""
    return make_callable(function, always_inline=False)


def vectorised(function: Function) -> Function:
    """Like `outline`, for loops whose sums may be taken in any order, as vector instructions need."""
    return make_callable(function, always_inline=False, reorders=True)


def is_compilable(function: Any) -> bool:
    """Whether compiled code can call it."""
    return bool(numba.config.DISABLE_JIT) or function in CALLABLE or numba.extending.is_jitted(function)


@functools.cache
def native(function: Function) -> Function:
    """Compile a function of one to four arguments for Python to call. The library's own are cached on disk."""
    if numba.config.DISABLE_JIT:
        return _interpreted(function)
    name = cache_name(function)
    if name is None:
        return _compile(function)
    # A closure's cells would enter Numba's cache key, and differ in every process; a global does not.
    entry = FunctionType(
        _FORWARDS[function.__code__.co_argcount - 1].__code__, {"_target": inline(function), "__name__": __name__}
    )
    entry.__qualname__ = f"native_{name}"
    dispatcher = _compile(entry)
    cache_on_disk(dispatcher, name)
    return dispatcher


def _interpreted(function: Callable[..., Any]) -> Any:
    def run(*arguments: Any) -> Any:
        with np.errstate(all="ignore"):  # as in compiled code, where integers wrap round
            return function(
                *(_with_records(given.value) if isinstance(given, Packed) else given for given in arguments)
            )

    return run


def _with_records(value: Any) -> Any:
    """Compiled code reads a structured array's fields as attributes, which plain NumPy allows only for records."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_with_records, value))
    is_structured = isinstance(value, np.ndarray) and value.dtype.names
    return value.view((np.record, value.dtype)) if is_structured else value


def record_type(names: str, dtype: Any = float) -> np.dtype:
    """A row of numbers with named fields: `row.view(record_type("a b"))[0].a` is `row[0]`, compiled or not."""
    return np.dtype((np.record, [(name, dtype) for name in names.split()]))
