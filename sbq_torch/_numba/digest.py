"""A name for compiled code that changes whenever the code could.

Numba's disk cache notices edits only to a function's own file, and would run stale code after any other.
"""

import hashlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba

_OWN_PACKAGES = ("sbq_torch", "sbq_envs")


def _source_files() -> list[Path]:
    specs = filter(None, map(importlib.util.find_spec, _OWN_PACKAGES))
    return sorted(path for spec in specs for path in Path(spec.origin or "").parent.rglob("*.py"))


def _stamps() -> list[tuple[int, int] | None]:
    return [(stat.st_mtime_ns, stat.st_size) if path.exists() and (stat := path.stat()) else None for path in _FILES]


def _hash(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


_FILES = _source_files()
_STAMPS_AT_IMPORT = _stamps()
SOURCES = _hash([hashlib.sha256(path.read_bytes()).digest() for path in _FILES], numba.__version__)
_MACHINE = llvmlite.binding.get_host_cpu_name(), numba.config.BOUNDSCHECK


def cache_name(function: Callable[..., Any]) -> str | None:
    """None if the function must not be cached: it reaches a user's code, or the sources have changed since import."""
    reached = list(_reached(function, set()))
    if None in reached or _stamps() != _STAMPS_AT_IMPORT:
        return None
    return f"{SOURCES}_{function.__name__.strip('<>')}_{_hash(reached, _MACHINE)}"


def _is_own(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _OWN_PACKAGES


def _reached(value: Any, seen: set[int]) -> Iterator[str | None]:
    """Describe a function and all that it refers to, since one source gives many closures. None is a user's code."""
    function = getattr(value, "py_func", value)
    if not inspect.isfunction(function):
        yield value.__name__ if inspect.ismodule(value) else repr(value)
    elif not _is_own(function.__module__):
        yield None
    else:
        yield f"{function.__module__} {function.__qualname__} {function.__code__.co_firstlineno}"
        if id(function) not in seen:
            seen.add(id(function))
            names = function.__code__.co_names
            referred = [function.__globals__[name] for name in names if name in function.__globals__]
            modules = [vars(module) for module in referred if inspect.ismodule(module) and _is_own(module.__name__)]
            referred += [module[name] for module in modules for name in names if name in module]
            for other in [*referred, *(cell.cell_contents for cell in function.__closure__ or ())]:
                yield from _reached(other, seen)
