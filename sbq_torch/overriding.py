"""Telling whether a user's code has taken the place of ours, which must then never be skipped."""

import inspect
from collections.abc import Callable
from typing import Any


def overrides(instance: Any, base: type, *methods: str) -> bool:
    """Whether a subclass, or an attribute of the instance, replaces any of these methods of `base`."""
    return any(getattr(getattr(instance, name), "__func__", None) is not getattr(base, name) for name in methods)


def takes_keyword(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
