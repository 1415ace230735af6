"""How per-step code is compiled: small `inline` functions, joined and optimised once in a `native` entry point."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import codegen, compiler, registry, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from . import intrinsics, packing

Function = TypeVar("Function", bound=Callable[..., Any])
_OWN_PACKAGES = ("sbq_torch", "sbq_envs")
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


class _Unoptimised(codegen.JITCodeLibrary):
    """Code that is only ever linked into a caller.

    Numba would optimise it and emit machine code, and then do both again inside each caller up the chain. For SBQ
    that is three quarters of the compile time.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def _make_callable(function: Function, always_inline: bool) -> Function:
    @functools.cache
    def compiled(arguments: tuple[types.Type, ...]) -> Any:
        flags, target = compiler.Flags(), registry.cpu_target
        flags.nrt = flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.error_model, flags.forceinline = "numpy", always_inline
        library = _Unoptimised(target.target_context.codegen(), function.__name__)
        contexts = target.typing_context, target.target_context
        return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library)

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Any:
            return None if keywords else compiled(tuple(map(types.unliteral, arguments))).signature

    infer_global(function, types.Function(Typing))

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, arguments)

    return function


def inline(function: Function) -> Function:
    """Let compiled code call a function, with positional arguments. Called from Python, it runs as plain Python."""
    return _make_callable(function, always_inline=True)


def outline(function: Function) -> Function:
    """Like `inline`, but free to stay a call: for large or rarely run code."""
    return _make_callable(function, always_inline=False)


@functools.cache
def native(function: Function) -> Function:
    """Compile a function of one to four arguments for Python to call.

    Numba's disk cache notices edits only to a function's own file, and would run stale code after any other. So the
    function is cached under a digest of all that it reaches, and only if all of that belongs to this library.
    """
    sources = list(_sources(function, set()))
    if None in sources:
        return numba.njit(function, error_model="numpy", no_cfunc_wrapper=True, nogil=True)
    tools = [_text(__file__), _text(intrinsics.__file__), _text(packing.__file__)]
    digest = hashlib.sha256(repr([sources, tools, numba.config.BOUNDSCHECK]).encode()).hexdigest()[:20]
    # A closure's cells would enter Numba's cache key, and differ in every process; a global does not.
    entry = FunctionType(
        _FORWARDS[function.__code__.co_argcount - 1].__code__, {"_target": inline(function), "__name__": __name__}
    )
    entry.__qualname__ = f"{function.__name__.strip('<>')}_{digest}"
    dispatcher = numba.njit(entry, error_model="numpy", no_cfunc_wrapper=True, nogil=True)
    with contextlib.suppress(RuntimeError):  # raised where no folder can be written
        dispatcher.enable_caching()
    return dispatcher


@functools.cache
def _text(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _sources(value: Any, seen: set[int]) -> Iterator[str | None]:
    """Describe a function and everything it refers to. None stands for code from outside the library."""
    function = getattr(value, "py_func", value)
    if not inspect.isfunction(function):
        yield value.__name__ if inspect.ismodule(value) else repr(value)
    elif function.__module__.partition(".")[0] not in _OWN_PACKAGES:
        yield None
    else:
        yield f"{function.__qualname__} {function.__code__.co_firstlineno} {_text(function.__code__.co_filename)}"
        if id(function) not in seen:
            seen.add(id(function))
            names = [name for name in function.__code__.co_names if name in function.__globals__]
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            for referred in [*(function.__globals__[name] for name in names), *cells]:
                yield from _sources(referred, seen)
