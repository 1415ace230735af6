"""Every use of Numba's private interface. pyproject.toml admits only the Numba releases that this was checked on.

What each buys over the public one:

    make_callable   compiles in a half to a third of the time that `overload` takes, to equally fast code.
    cache_on_disk   survives a damaged file. With `cache=True`, one is an error or a crash in every later run.
    compile_timer and is_compiling keep compiling out of the reported CPU time, and let Ctrl-C stop it.
"""

import contextlib
import functools
import hashlib
import pickle
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

from numba import TypingError, types
from numba.core import caching, codegen, compiler, compiler_lock, cpu_options, event, registry, serialize
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.extending import infer_getattr, lower_builtin

from .digest import SOURCES

Function = TypeVar("Function", bound=Callable[..., Any])
CALLABLE: set[Any] = set()


class _Unoptimised(codegen.JITCodeLibrary):
    """Code that is only ever linked into a caller.

    Numba would optimise it and emit machine code, and then do both again inside each caller up the chain.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _uniquely_named(function: Any) -> FunctionType:
    """Numba tells closures of one name apart by a count, which repeats in every process.

    Two of them that different processes had cached could share a symbol, and one would then run in place of the other.
    """
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__qualname__ = f"u{secrets.token_hex(8)}.{function.__qualname__}"
    return twin


@functools.cache
def make_callable(function: Function, always_inline: bool, reorders: bool = False) -> Function:
    """Let compiled code call a plain function. One that `reorders` may regroup its sums and fuse its products."""

    @functools.cache
    def compiled(arguments: tuple[types.Type, ...]) -> Any:
        flags, target = compiler.Flags(), registry.cpu_target
        flags.nrt = flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.error_model, flags.forceinline = "numpy", always_inline
        flags.fastmath = cpu_options.FastMathOptions({"reassoc", "contract", "nsz"} if reorders else False)
        library = _Unoptimised(target.target_context.codegen(), function.__name__)
        contexts = target.typing_context, target.target_context
        return compiler.compile_extra(*contexts, _uniquely_named(function), arguments, None, flags, {}, library)

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Any:
            if keywords:
                raise TypingError(f"call {function.__name__} with positional arguments only")
            return compiled(tuple(map(types.unliteral, arguments))).signature

    infer_global(function, types.Function(Typing))
    CALLABLE.add(function)

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        block, first = builder.block, len(builder.block.instructions)
        value = context.call_internal(builder, result.fndesc, signature, arguments)
        for instruction in block.instructions[first:] if reorders else ():
            if instruction.opname == "call":  # inlined, it would be regrouped, and round, differently in each caller
                instruction.attributes.add("noinline")
        return value

    return function


def type_attributes(kind: type, resolve: Callable[[Any, str], Any]) -> None:
    """Have `resolve(type, name)` give the type of any attribute, which `overload_attribute` does only by name."""

    @infer_getattr
    class Attributes(AttributeTemplate):
        key = kind

        def generic_resolve(self, owner: Any, name: str) -> Any:
            return resolve(owner, name)


class _CheckedFiles:
    """A file per signature, behind a checksum. What cannot be read or written is compiled again."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    def _path(self, key: Any) -> Path:
        return self._folder / f"{self._name}_{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def load(self, key: Any) -> Any:
        try:
            contents = self._path(key).read_bytes()
        except OSError:
            return None
        return pickle.loads(contents[32:]) if hashlib.sha256(contents[32:]).digest() == contents[:32] else None

    def save(self, key: Any, compiled: Any) -> None:
        contents, draft = serialize.dumps(compiled), self._folder / f"{SOURCES}_{secrets.token_hex(8)}.nbc"
        with contextlib.suppress(OSError):
            draft.write_bytes(hashlib.sha256(contents).digest() + contents)
            draft.replace(self._path(key))
            for path in self._folder.glob("*.nbc"):
                if not path.name.startswith(SOURCES):  # from other sources, so of no further use
                    path.unlink()


def cache_on_disk(dispatcher: Any, name: str) -> None:
    with contextlib.suppress(RuntimeError):  # raised where no folder can be written
        cache = caching.FunctionCache(dispatcher.py_func)
        cache._cache_file = _CheckedFiles(Path(cache.cache_path), name)
        dispatcher._cache = cache


@contextlib.contextmanager
def compile_timer() -> Iterator[list[float]]:
    """Give a list whose last entry, afterwards, is the seconds spent compiling."""
    with event.install_timer("numba:compiler_lock", (seconds := [0.0]).append):
        yield seconds


def is_compiling() -> bool:
    return compiler_lock.global_compiler_lock.is_locked()
