"""Benchmarks for kernel reinforcement learning. Importing this package registers them with Gymnasium."""

from .catalogue import BENCHMARKS, Benchmark, make
from .table import TableEnv
from .toy_text import from_toy_text, with_factors

__all__ = ["BENCHMARKS", "Benchmark", "TableEnv", "from_toy_text", "make", "with_factors"]
