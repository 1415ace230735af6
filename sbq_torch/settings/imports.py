"""Finding what a user names as `module:object`."""

import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from sbq_torch.errors import InputError


def is_import_path(name: str) -> bool:
    """Whether a name is `module:object`, as opposed to plain text or Gymnasium's `module:Id-v0`."""
    return bool(re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", name))


def import_object(name: str) -> Any:
    """Import `module:object`, looking in the working folder first, as `python -m` does."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot import {name}: {error}; name it as module:object, from the working folder") from error
