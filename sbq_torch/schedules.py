"""Settings that change as an agent learns. Each has a text form, such as "linear(1, 0.05, 20000)"."""

import ast
import math
from numbers import Real
from typing import Any, NamedTuple, Self

from .errors import InputError, number
from .jit import inline

CONSTANT, LINEAR, EXPONENTIAL, POLYNOMIAL, BY_VISITS = range(5)


class Schedule(NamedTuple):
    kind: int
    start: float
    shape: float  # the end value, or the power of a polynomial
    span: float

    def __call__(self, steps: int, visits: int = 1) -> float:
        return value_at(self, steps, visits)

    def __str__(self) -> str:
        return repr(self.start) if self.kind == CONSTANT else f"{list(_FORMS)[self.kind - 1]}{self[1:]}"


class Rate(float):
    """A scheduled setting as read from an agent: a number, its value now, that can also be called for any step.

    Multiplying or dividing it scales the whole schedule. Other arithmetic gives a plain number.
    """

    __slots__ = ("_steps", "schedule")
    schedule: Schedule
    _steps: int

    def __new__(cls, schedule: Schedule, steps: int) -> Self:
        rate = float.__new__(cls, value_at(schedule, steps, 1))
        rate.schedule, rate._steps = schedule, steps
        return rate

    def __reduce__(self) -> tuple[Any, ...]:
        return Rate, (self.schedule, self._steps)

    def __call__(self, steps: int, visits: int = 1) -> float:
        return value_at(self.schedule, steps, visits)

    def __mul__(self, factor: Any) -> Any:
        if not isinstance(factor, Real):
            return float(self) * factor
        kind, start, shape, span = self.schedule
        scale = float(factor)
        return Rate(Schedule(kind, scale * start, scale * shape if kind < POLYNOMIAL else shape, span), self._steps)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)


@inline
def value_at(schedule: Schedule, steps: int, visits: int) -> float:
    """The value after `steps` updates in all, at a pair's visit number `visits` (the first is 1)."""
    if schedule.kind == CONSTANT:
        return schedule.start
    if schedule.kind == LINEAR:
        if steps >= schedule.span:
            return schedule.shape
        return schedule.start + (schedule.shape - schedule.start) * steps / schedule.span
    if schedule.kind == EXPONENTIAL:
        return schedule.shape + (schedule.start - schedule.shape) * 0.5 ** (steps / schedule.span)
    fraction = schedule.span / (schedule.span + (visits - 1 if schedule.kind == BY_VISITS else steps))
    return schedule.start * (fraction if schedule.shape == 1.0 else fraction**schedule.shape)


def _make(kind: int, start: float, shape: float, span: float) -> Schedule:
    name = list(_FORMS)[kind - 1]
    return Schedule(
        kind,
        number(f"the start of {name}", start, 0),
        number(f"the second value of {name}", shape, 0),
        number(f"the third value of {name}", span, 0, above=True),
    )


def linear(start: float, end: float, steps: float) -> Schedule:
    """Move from `start` to `end` over `steps` updates, then stay."""
    return _make(LINEAR, start, end, steps)


def exponential(start: float, end: float, half_life: float) -> Schedule:
    """Halve the gap to `end` every `half_life` updates."""
    return _make(EXPONENTIAL, start, end, half_life)


def polynomial(start: float, power: float = 1.0, delay: float = 1.0) -> Schedule:
    """start * (delay / (delay + t)) ** power, after t updates."""
    return _make(POLYNOMIAL, start, power, delay)


def by_visits(start: float, power: float = 1.0, delay: float = 1.0) -> Schedule:
    """Like `polynomial`, but t counts earlier visits to the pair being updated. For step sizes only."""
    return _make(BY_VISITS, start, power, delay)


_FORMS: dict[str, Any] = {form.__name__: form for form in (linear, exponential, polynomial, by_visits)}


def as_schedule(name: str, value: Any, high: float = math.inf, *, per_pair: bool = False) -> Schedule:
    """Return a number, a schedule or its text form as a schedule with values in [0, high]."""
    if isinstance(value, Rate):
        value = value.schedule
    if isinstance(value, str) or (callable(value) and not isinstance(value, Schedule)):
        try:
            form, _, arguments = str(value).partition("(")
            value = _FORMS[form.strip()](*ast.literal_eval(f"({arguments.rstrip()[:-1]},{arguments.rstrip()[-1]}"))
        except (LookupError, SyntaxError, TypeError, ValueError) as error:
            cause = f" ({error})" if isinstance(error, InputError) else ""
            raise InputError(
                f"{name} must be a number or a schedule such as 'linear(1, 0.05, 20000)', not {value!r}{cause}"
            ) from None
    if not isinstance(value, Schedule):
        return Schedule(CONSTANT, number(name, value, 0, high), 0.0, 1.0)
    if value.kind == BY_VISITS and not per_pair:
        raise InputError(f"{name} cannot follow visits; use linear, exponential or polynomial")
    for level in (value.start, value.shape) if value.kind < POLYNOMIAL else (value.start,):
        number(name, level, 0, high)
    return value
