"""The `sbq` command."""

from .arguments import main

__all__ = ["main"]
