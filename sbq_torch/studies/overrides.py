"""Settings from presets, files and `--set`, and which agent and environment each applies to.

A key is `[ENV.][AGENT.]setting` for agents, or `[ENV.]env.setting` for environments. In a TOML file the prefixes
are tables. An unscoped setting goes to every agent that takes it.
"""

import ast
import contextlib
import importlib.resources
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from sbq_envs import BENCHMARKS
from sbq_torch.agents.registry import AGENTS
from sbq_torch.errors import InputError, one_of
from sbq_torch.settings.plain import plain

PRESETS = {"tuned": ["tuned.toml", "zoo.toml"], "paper": ["paper.toml"], "none": []}
ENV = "env"  # in place of an agent's name: the setting is the environment's


class Override(NamedTuple):
    env: str | None
    agent: str | None
    key: str
    value: Any


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `key=value` texts. A value is TOML, or a Python literal, or else plain text."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = map(str.strip, assignment.partition("="))
        if not (key and equals):
            raise InputError(f"--set needs key=value, such as gamma=0.95, not {assignment!r}")
        settings[key] = text
        with contextlib.suppress(ValueError, SyntaxError):
            settings[key] = ast.literal_eval(text)
        with contextlib.suppress(tomllib.TOMLDecodeError):
            settings[key] = tomllib.loads(f"value = {text}")["value"]
    return settings


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def preset_overrides(preset: str, env: str) -> list[Override]:
    found = []
    for file in PRESETS[one_of("preset", preset, list(PRESETS))]:
        table = tomllib.loads((importlib.resources.files("sbq_envs") / "presets" / file).read_text("utf-8"))
        found += scope(table, [env, *table.keys() & gymnasium.registry], ())
    return [override for override in found if override.env in (None, env)]


def is_as_tuned(env: str, settings: Mapping[str, Any]) -> bool:
    """Whether these settings leave a task as it was when its preset was tuned. `compiled` gives the same task."""
    defaults = BENCHMARKS[env].settings if env in BENCHMARKS else {}
    return all(
        key == "compiled" or (key in defaults and plain(value) == plain(defaults[key]))
        for key, value in settings.items()
    )


def scope(settings: Mapping[str, Any], envs: Collection[str], agents: Collection[str]) -> list[Override]:
    """Flatten settings, with the most specific last. `envs` and `agents` add to the built-in names."""
    found = _walk(settings, None, None, [*envs, *BENCHMARKS], [*agents, *AGENTS, ENV])
    return sorted(found, key=lambda override: (override.env is not None, override.agent is not None))


def _walk(
    settings: Mapping[str, Any], env: str | None, agent: str | None, envs: list[str], agents: list[str]
) -> Iterator[Override]:
    for key, value in settings.items():
        scopes = ([] if env or agent else envs) + ([] if agent else agents)
        name = max((name for name in scopes if f"{key}.".startswith(f"{name}.")), key=len, default=None)
        if name is None:
            if "." in key:
                one_of("agent or environment", key.partition(".")[0], scopes)
            yield Override(env, agent, key, value)
            continue
        inner = value if key == name else {key[len(name) + 1 :]: value}
        if not isinstance(inner, Mapping):
            raise InputError(f"{key} names a group of settings; write {key}.SETTING=VALUE")
        yield from _walk(inner, env, name, envs, agents) if name in agents else _walk(inner, name, None, envs, agents)


def for_env(overrides: Iterable[Override], env: str) -> dict[str, Any]:
    return {key: value for at, agent, key, value in overrides if agent == ENV and at in (None, env)}


def for_agent(
    overrides: Iterable[Override], env: str, names: Collection[str], takes: Collection[str]
) -> dict[str, Any]:
    """The settings for an agent that goes by any of `names` and takes the settings in `takes`."""
    return {
        key: value
        for at, agent, key, value in overrides
        if at in (None, env) and (agent in names or (agent is None and key in takes))
    }
