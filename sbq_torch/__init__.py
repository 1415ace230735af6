"""Reinforcement learning that generalises through kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .agents.adaptive_sbq import AdaptiveSBQ as AdaptiveSBQ
    from .agents.base import Agent as Agent
    from .agents.compiled import CompiledAgent as CompiledAgent
    from .agents.compiled import Rules as Rules
    from .agents.dqn import DQN as DQN
    from .agents.q_learning import QLearning as QLearning
    from .agents.q_measure import QMeasure as QMeasure
    from .agents.random import RandomAgent as RandomAgent
    from .agents.registry import load as load
    from .agents.sbq import SBQ as SBQ
    from .agents.tabular import TabularAgent as TabularAgent
    from .compiled_env import CompiledEnv as CompiledEnv
    from .compiled_env import Dynamics as Dynamics
    from .errors import DivergenceError as DivergenceError
    from .errors import InputError as InputError
    from .features import Features as Features
    from .metrics import Metric as Metric
    from .studies.plan import plan_study as plan_study
    from .studies.report import write_report as write_report
    from .studies.runner import run_study as run_study
    from .studies.tuning import tune as tune
    from .training.evaluation import evaluate as evaluate
    from .training.trainer import Trainer as Trainer

# Names load on first use, so that `sbq --help` and the environments do not wait for torch.
_HOMES = {
    "AdaptiveSBQ": "agents.adaptive_sbq",
    "Agent": "agents.base",
    "CompiledAgent": "agents.compiled",
    "CompiledEnv": "compiled_env",
    "DQN": "agents.dqn",
    "DivergenceError": "errors",
    "Dynamics": "compiled_env",
    "Features": "features",
    "InputError": "errors",
    "Metric": "metrics",
    "QLearning": "agents.q_learning",
    "QMeasure": "agents.q_measure",
    "RandomAgent": "agents.random",
    "Rules": "agents.compiled",
    "SBQ": "agents.sbq",
    "TabularAgent": "agents.tabular",
    "Trainer": "training.trainer",
    "evaluate": "training.evaluation",
    "load": "agents.registry",
    "plan_study": "studies.plan",
    "run_study": "studies.runner",
    "tune": "studies.tuning",
    "write_report": "studies.report",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return __all__
