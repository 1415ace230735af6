"""Finding what a user names as `module:object`."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from .errors import InputError


def import_object(name: str) -> Any:
    """Import `module:object`, looking in the working folder first, as `python -m` does."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot import {name}: {error}; name it as module:object, from the working folder") from error
