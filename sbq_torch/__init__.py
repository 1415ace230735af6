"""Reinforcement learning that generalises through kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .agents.adaptive.agent import AdaptiveSBQ as AdaptiveSBQ
    from .agents.base import Agent as Agent
    from .agents.baselines.dqn import DQN as DQN
    from .agents.baselines.random import RandomAgent as RandomAgent
    from .agents.baselines.sac import SAC as SAC
    from .agents.compiled import CompiledAgent as CompiledAgent
    from .agents.planning.agent import PlanningSBQ as PlanningSBQ
    from .agents.planning.agent import PrioritizedSweeping as PrioritizedSweeping
    from .agents.q_measure.agent import QMeasure as QMeasure
    from .agents.registry import load as load
    from .agents.rules import Rules as Rules
    from .agents.sbq.agent import SBQ as SBQ
    from .agents.tabular.agent import TabularAgent as TabularAgent
    from .agents.tabular.q_learning import QLearning as QLearning
    from .errors import DivergenceError as DivergenceError
    from .errors import InputError as InputError
    from .logs.export import export_policy as export_policy
    from .logs.fitting import fit_log as fit_log
    from .settings.declared import Setting as Setting
    from .spaces.features import Features as Features
    from .spaces.metric import Metric as Metric
    from .studies.plan import plan_study as plan_study
    from .studies.report import write_report as write_report
    from .studies.runner import run_study as run_study
    from .studies.tuning import tune as tune
    from .tasks.arrays import model_from_arrays as model_from_arrays
    from .tasks.compiled import CompiledEnv as CompiledEnv
    from .tasks.compiled import Dynamics as Dynamics
    from .tasks.enumeration import enumerate_model as enumerate_model
    from .training.evaluation import evaluate as evaluate
    from .training.trainer import Trainer as Trainer

# Names load on first use, so that `sbq --help` and the environments do not wait for torch.
_HOMES = {
    "AdaptiveSBQ": "agents.adaptive.agent",
    "Agent": "agents.base",
    "CompiledAgent": "agents.compiled",
    "CompiledEnv": "tasks.compiled",
    "DQN": "agents.baselines.dqn",
    "DivergenceError": "errors",
    "Dynamics": "tasks.compiled",
    "Features": "spaces.features",
    "InputError": "errors",
    "Metric": "spaces.metric",
    "PlanningSBQ": "agents.planning.agent",
    "PrioritizedSweeping": "agents.planning.agent",
    "QLearning": "agents.tabular.q_learning",
    "QMeasure": "agents.q_measure.agent",
    "RandomAgent": "agents.baselines.random",
    "Rules": "agents.rules",
    "SAC": "agents.baselines.sac",
    "SBQ": "agents.sbq.agent",
    "Setting": "settings.declared",
    "TabularAgent": "agents.tabular.agent",
    "Trainer": "training.trainer",
    "enumerate_model": "tasks.enumeration",
    "evaluate": "training.evaluation",
    "export_policy": "logs.export",
    "fit_log": "logs.fitting",
    "load": "agents.registry",
    "model_from_arrays": "tasks.arrays",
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
