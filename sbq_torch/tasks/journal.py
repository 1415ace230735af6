"""A record of an environment's latest steps, from which it or its twin can be put in the same state.

Part of an environment's state is numbers in its attributes, which can be saved. The rest, in a physics engine or a
simulator outside, can only be had by repeating the episode from its seed. So the journal keeps a mark, which is the
attributes at some recent point, and all that has been done since. Repeating that also shows whether it worked.
"""

import time
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.spaces.actions import Actions

from . import attributes
from .driver import Driver, Outcome, own_copy
from .generators import global_states, moved, own_globals, set_global_states
from .layers import is_self_contained

MAX_EPISODE = 5000  # steps that are kept of one episode; past that, only its attributes can restore it
_CHECKED = 256  # the fewest steps that a replay should cover
_INTEGERS, _NUMBERS = (int, np.integer), (float, int)
_MAX_KEPT = 50_000
_MARKING_SHARE = 0.02  # of the time


class _Mark(NamedTuple):
    position: int  # among the events
    attributes: attributes.Attributes
    generators: dict[str, Any]
    check: int


class _Reset(NamedTuple):
    seed: int


class Resumed(NamedTuple):
    repeated: bool  # whether the replay gave the same observations and rewards
    changed: list[
        str
    ]  # a sentence on each of the environment's attributes that was constant in the saved run, and differs


class Journal(Driver):
    keeps_whole_episodes = False  # for a simulator outside, which no attributes can restore

    def __init__(self, env: Any, masks: bool = True) -> None:
        super().__init__(env, masks)
        self.last_obs: Any = None
        self._actions = Actions(env.action_space)
        self._events: list[Any] = []  # actions and resets
        self._marks: list[_Mark] = []
        self._first: attributes.Attributes = {}
        self._check, self._long_at, self._due = 0, MAX_EPISODE, 0.0

    def reset(self, *, seed: Any = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        since = len(self._events) - self._marks[-1].position if self._marks else _MAX_KEPT
        if since >= _MAX_KEPT or (since >= _CHECKED and time.perf_counter() > self._due):
            self._mark()
        self._events.append(_Reset(seed))
        self._long_at = len(self._events) + MAX_EPISODE
        self.last_obs, _ = result = super().reset(seed=seed, **options)
        self._check = checked(self._check, self.last_obs, 0.0)
        return result

    def step(self, action: Any) -> Outcome:
        if len(self._events) >= self._long_at and not self.keeps_whole_episodes:
            self._mark()
            self._long_at = len(self._events) + MAX_EPISODE
        self._events.append(action if type(action) is int else own_copy(action))
        outcome = Driver.step(self, action)
        self.last_obs = outcome[0]
        self._check = checked(self._check, outcome[0], outcome[1])
        return outcome

    def _mark(self) -> None:
        started = time.perf_counter()
        if self._marks:  # keep the last one, until enough has followed the new one
            del self._events[: self._marks[-1].position]
            self._marks = [self._marks[-1]._replace(position=0)]
        self._marks.append(_Mark(len(self._events), attributes.capture(self.env), global_states(), self._check))
        self._first = self._first or self._marks[0].attributes
        self._due = started + (time.perf_counter() - started) / _MARKING_SHARE

    def _recent(self) -> tuple[_Mark, list[Any]]:
        mark = self._marks[-1] if len(self._events) - self._marks[-1].position >= _CHECKED else self._marks[0]
        return mark, self._events[mark.position :]

    def replay_on(self, env: Any) -> bool:
        """Repeat the latest steps on this environment or a copy, and say whether they came out the same."""
        if not self._marks:
            return True
        with own_globals():
            mark, events = self._recent()
            return self._replay(env, mark, events, (), attributes.capture(env)) == self._check

    def _replay(
        self, env: Any, mark: _Mark, events: list[Any], leave: Collection[str], later: Collection[str]
    ) -> int | None:
        """Return the check, or None if the steps cannot be taken. `later` are the attributes at their end."""
        driver, check, ended = Driver(env, masks=False), mark.check, False
        with driver.attached():
            if not isinstance(events[0], _Reset) or not is_self_contained(env):
                driver.reset(seed=0)  # which makes whatever the attributes belong to
            attributes.restore(env, mark.attributes, leave, {*later} - mark.attributes.keys())
            set_global_states(mark.generators)
            for event in events:
                if isinstance(event, _Reset):
                    self.last_obs, reward, ended = driver.reset(seed=event.seed)[0], 0.0, False
                elif ended:
                    return None
                else:
                    try:
                        self.last_obs, reward, terminated, truncated, _ = driver.step(own_copy(event))
                    except Exception:  # it has strayed to a state that forbids this action
                        return None
                    ended = terminated or truncated
                check = checked(check, self.last_obs, reward)
        return check

    def snapshot(self) -> bytes:
        if not self._marks:
            return b""
        (mark, events), now, generators = self._recent(), attributes.capture(self.env), global_states()
        drawn_from = moved(mark.generators, generators)
        taken = [event for event in events if not isinstance(event, _Reset)]
        saved = {
            "attributes": now,
            "marked": {
                path: mark.attributes.get(path)
                for path in now | mark.attributes
                if now.get(path) != mark.attributes.get(path)
            },
            "constant": [path for path in now if self._first.get(path) == mark.attributes.get(path) == now[path]],
            "generators": [{name: states[name] for name in drawn_from} for states in (mark.generators, generators)],
            "resets": [(at, event.seed) for at, event in enumerate(events) if isinstance(event, _Reset)],
            "actions": self._actions.codes(taken),
            "checks": (mark.check, self._check),
        }
        return attributes.to_bytes(saved)

    def restore(self, snapshot: bytes) -> Resumed:
        """Put the environment in the saved state, and carry on the record from there."""
        if not snapshot:
            return Resumed(True, [])
        saved, found = attributes.from_bytes(snapshot), attributes.capture(self.env)
        final, (first_check, last_check) = saved["attributes"], saved["checks"]
        events = [self._actions.action(code) for code in saved["actions"]]
        for at, seed in saved["resets"]:
            events.insert(at, _Reset(seed))
        marked = {path: data for path, data in ((final or found) | saved["marked"]).items() if data is not None}
        mark = _Mark(0, marked, saved["generators"][0], first_check)
        changed = [path for path in saved["constant"] if found.get(path, final[path]) != final[path]]
        changed = [path for path in changed if attributes.is_restorable(final[path])]
        # A lone number may be a handle or a port of this process, so it is left unless the replay needs the old one.
        numbers = [path for path in changed if attributes.is_number(final[path])]
        with own_globals():
            for leave in (numbers, []) if numbers else ([],):
                check = self._replay(self.env, mark, events, leave, final)
                if repeated := check is not None and last_check in (None, check):
                    break
        attributes.restore(self.env, final, leave if repeated else numbers)
        set_global_states(saved["generators"][1])
        now = attributes.capture(self.env)  # text is never put back, so only the replay can have made it right
        repeated &= all(now.get(path, final[path]) == final[path] for path in final.keys() - saved["constant"])
        if repeated:
            self._marks, self._events, self._check = [mark], events, check or 0
            self._first = {path: final[path] for path in saved["constant"]}
            self._long_at = max((at + 1 for at, _ in saved["resets"]), default=0) + MAX_EPISODE
        return Resumed(repeated, [_difference(path, found, final, now) for path in changed if path.startswith("0.")])


def _difference(path: str, *versions: attributes.Attributes) -> str:
    found, saved, now = (version.get(path, b"") for version in versions)
    values = (
        f" is {attributes.from_bytes(found)} here and {attributes.from_bytes(saved)} there"
        if attributes.is_number(saved)
        else " differs"
    )
    outcome = "set back" if now == saved else "left, as the latest steps do not depend on it"
    return f"{path[2:]}{values}, and has been {outcome}"


def checked(check: int, obs: Any, reward: Any) -> int:
    """Add a step to a running check. Unlike those of text, the hashes of numbers are the same in every process."""
    if type(obs) is np.ndarray:
        obs = zlib.crc32(obs.tobytes())
    elif not isinstance(obs, _INTEGERS):
        obs = zlib.crc32(np.array(_flat(obs), dtype=float).tobytes())
    return hash((check, obs, reward if isinstance(reward, _NUMBERS) else sum(_flat(reward))))


def _flat(value: Any) -> list[float]:
    """The numbers in an observation of any space."""
    if isinstance(value, dict | tuple):
        return [number for part in (value.values() if isinstance(value, dict) else value) for number in _flat(part)]
    return [] if value is None or isinstance(value, str) else np.ravel(value).tolist()
