"""Settings that are declared once, as class attributes with a default and a check."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeVar, overload

from sbq_torch.errors import InputError, one_of
from sbq_torch.schedules import Rate, Schedule

Value = TypeVar("Value")
SPACES = ("observation_space", "action_space")


@dataclasses.dataclass
class Entry:
    """One setting of one agent."""

    value: Any  # checked, and in the form that the agent uses
    stated: Any  # as it was given
    initial: Any  # as it was given, when learning began
    chosen: bool  # False if it is a default


class Setting(Generic[Value]):
    """An argument of the constructor and an attribute, which is checked on assignment and saved in checkpoints.

    `check(name, value, *limits, **options)` returns the value to keep. A default of None also admits None, and
    `automatic(agent)` may then give the value. A `fixed` setting shapes what has been learned, so it cannot change.
    """

    def __init__(
        self,
        default: Any,
        check: Callable[..., Value] = lambda _name, value: value,
        *limits: Any,
        fixed: bool = False,
        automatic: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        self.default, self.fixed, self.automatic = default, fixed, automatic
        self._check, self._limits, self._options, self._optional = check, limits, options, default is None

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def with_default(self, default: Any, automatic: Callable[[Any], Any] | None = None) -> Self:
        """The same setting, for a subclass in which it has another default."""
        twin = copy.copy(self)
        twin.default, twin.automatic, twin._optional = default, automatic, self._optional or default is None
        return twin

    def entry(self, stated: Any, chosen: bool) -> Entry:
        if stated is None and self._optional:
            return Entry(None, None, None, chosen)
        value = self._check(self.name, stated, *self._limits, **self._options)
        stated = value if isinstance(value, Schedule) else stated  # so that two spellings are one schedule
        return Entry(value, stated, stated, chosen)

    @overload
    def __get__(self, agent: None, owner: type) -> Self: ...
    @overload
    def __get__(self, agent: object, owner: type) -> Value: ...
    def __get__(self, agent: Any, owner: type) -> Any:
        if agent is None:
            return self
        entry = agent._setting_entries[self.name]
        if self.name in agent._hidden_names:
            raise AttributeError(self.name)  # a subclass has a layer of this name, which torch will now find
        return Rate(entry.value, agent.steps) if type(entry.value) is Schedule else entry.value

    def __set__(self, agent: Any, stated: Any) -> None:
        if self.fixed:
            raise InputError(f"{self.name} is fixed once an agent is built; pass it to {type(agent).__name__}(...)")
        stated = self.automatic(agent) if stated is None and self.automatic else stated
        old, new = agent._setting_entries[self.name], self.entry(stated, chosen=True)
        if agent.steps:
            new.initial, new.chosen = old.initial, old.chosen
        agent._setting_entries[self.name] = new
        agent._forget_views(buffers_changed=False)


def declared(cls: type) -> dict[str, Setting[Any]]:
    """A class's settings, with those of its bases first."""
    attributes = [item for base in reversed(cls.__mro__) for item in vars(base).items()]
    return {name: value for name, value in attributes if isinstance(value, Setting)}


def enter_settings(agent: Any, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Check a new agent's settings. `defaults` replace those of its class."""
    cls, agent._setting_entries = type(agent), {}
    for name in given.keys() - declared(cls).keys():
        one_of(f"{cls.__name__} setting", name, [known for known in defaults_of(cls) if known != name])
    for name, setting in declared(cls).items():
        stated = given.get(name, defaults.get(name, setting.default))
        agent._setting_entries[name] = setting.entry(stated, chosen=name in given)
    for name, setting in declared(cls).items():
        if setting.automatic and agent._setting_entries[name].stated is None:
            agent._setting_entries[name] = setting.entry(setting.automatic(agent), chosen=name in given)


def named_arguments(cls: type, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to an agent's constructor, apart from the two spaces."""
    _self, *parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    given = dict(zip(names, args, strict=False)) | keywords
    return {name: value for name, value in given.items() if name not in (*names[:2], *SPACES)}


def defaults_of(cls: Callable[..., Any]) -> dict[str, Any]:
    """Every setting that an agent or environment takes, with its default, following `**settings` upwards."""
    settings: dict[str, Any] = {}
    builders: list[Any] = [cls]
    if isinstance(cls, type):
        settings = {name: setting.default for name, setting in declared(cls).items()}
        takers = [at for at, base in enumerate(cls.__mro__) if declared(base)]  # the last of them enters the settings
        builders = [vars(base).get("__init__") for base in cls.__mro__[: takers[-1] if takers else None]]
    defaults: dict[str, Any] = {}
    for builder in filter(inspect.isfunction, builders):
        parameters = list(inspect.signature(builder).parameters.values())
        for parameter in parameters:
            if parameter.default is not parameter.empty:
                defaults.setdefault(parameter.name, parameter.default)
            elif parameter in parameters[3:] and not str(parameter).startswith("*"):
                defaults.setdefault(parameter.name, None)
        if parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            return defaults
    return settings | defaults
