"""The exact store: one atom per distinct pair visited, in any number of dimensions and with any kernel.

A step costs time in proportion to the atoms. With a budget, atoms within a radius of each other are merged, and the
radius widens whenever the budget is reached.
"""

import ctypes
import math
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from sbq_torch.errors import InputError
from sbq_torch.jit import Packed, call_back, inline, native, outline, signed, unsigned
from sbq_torch.spaces.tensors import is_tracing

from .store import MU, NU, Contents, Sums, add

Kernel = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
HUGE = 1e300  # exponents stop here, so that their differences stay numbers
UNDERFLOW = 750.0  # as a horizon, it passes over only kernels that are 0 anyway
_FIRST_ROWS = 1024
_KEPT = 0.85  # of the budget, after merging
_INTERRUPTED, _FAILED = 1, 2


class Atoms(NamedTuple):
    states: np.ndarray
    places: np.ndarray
    weights: np.ndarray  # [atom, (MU, NU)]
    used: np.ndarray
    radius: np.ndarray  # one entry: in bandwidths
    scale: np.ndarray  # per axis, 1 / bandwidth
    boxed: bool
    horizon: float  # an atom whose kernel is below exp(-horizon) of the nearest one's is passed over
    kernel: int  # the address of a function that fills in `exponents` for `query`, or 0 for the Gaussian
    query: np.ndarray
    exponents: np.ndarray  # scratch: minus the log of each atom's kernel


@inline
def _squared_distance(atoms: Atoms, atom: int, obs: np.ndarray) -> float:
    total = 0.0
    for axis in range(len(obs)):
        total += ((atoms.states[atom, axis] - obs[axis]) * atoms.scale[axis]) ** 2
    return total if total < HUGE else HUGE


@outline
def read(atoms: Atoms, obs: np.ndarray, sums: Sums) -> None:
    """Kernels are taken relative to the nearest atom's. That leaves q as it is, and never gives 0 / 0."""
    count, exponents = unsigned(atoms.used[0]), atoms.exponents
    if atoms.kernel and count:
        for axis in range(len(obs)):
            atoms.query[axis] = obs[axis]
        status = call_back(atoms.kernel)
        if status == _INTERRUPTED:
            raise KeyboardInterrupt()
        if status == _FAILED:
            raise InputError("the kernel failed, with the error shown above")
    least = HUGE
    for atom in range(count):
        exponent = exponents[atom] if atoms.kernel else 0.5 * _squared_distance(atoms, atom, obs)
        exponents[atom], least = exponent, exponent if exponent < least else least
    listed = 0 if atoms.boxed else len(sums.weights)
    for entry in range(listed):
        sums.weights[entry, MU] = sums.weights[entry, NU] = 0.0
    for atom in range(count if least < HUGE else unsigned(0)):
        if exponents[atom] - least > atoms.horizon:
            continue
        entry, kernel = int(atoms.places[atom, 0]), math.exp(least - exponents[atom])
        if atoms.boxed:
            entry, listed = listed, listed + 1
            sums.weights[entry, MU] = sums.weights[entry, NU] = 0.0
            for axis in range(atoms.places.shape[1]):
                sums.places[entry, axis] = atoms.places[atom, axis]
        sums.weights[entry, MU] += kernel * atoms.weights[atom, MU]
        sums.weights[entry, NU] += kernel * atoms.weights[atom, NU]
    sums.used[0] = listed


@inline
def _nearest(atoms: Atoms, count: int, obs: np.ndarray, place: np.ndarray) -> tuple[int, float]:
    """Among the first `count` atoms, and those of the same action unless it is continuous."""
    best, least = -1, np.inf
    for atom in range(unsigned(count)):
        if atoms.boxed or atoms.places[atom, 0] == place[0]:
            squared = _squared_distance(atoms, atom, obs)
            for axis in range(len(place) if atoms.boxed else 0):
                squared += (atoms.places[atom, axis] - place[axis]) ** 2
            if squared < least:
                best, least = signed(atom), squared
    return best, math.sqrt(least)


@inline
def _put(atoms: Atoms, row: int, obs: np.ndarray, place: np.ndarray, mu: float, nu: float) -> None:
    for axis in range(len(obs)):
        atoms.states[row, axis] = obs[axis]
    for axis in range(len(place)):
        atoms.places[row, axis] = place[axis]
    atoms.weights[row, MU], atoms.weights[row, NU] = mu, nu


@outline
def deposit(atoms: Atoms, obs: np.ndarray, place: np.ndarray, atom: Any) -> bool:
    row, distance = _nearest(atoms, atoms.used[0], obs, place)
    if row < 0 or (distance > atoms.radius[0] and atom.mu):  # weight for nu alone follows an earlier atom
        row = atoms.used[0]
        if row == len(atoms.states):
            raise MemoryError("the atoms have not been given room to grow")
        atoms.used[0] += 1
        _put(atoms, row, obs, place, 0.0, 0.0)
    add(atoms.weights[row], 1.0, atom)
    return atoms.used[0] < len(atoms.states)


@native
def _merge(atoms: Atoms) -> None:
    kept = 0
    for atom in range(atoms.used[0]):
        state, place, mu, nu = atoms.states[atom], atoms.places[atom], atoms.weights[atom, MU], atoms.weights[atom, NU]
        row, distance = _nearest(atoms, kept, state, place)
        if distance <= atoms.radius[0]:
            atoms.weights[row, MU] += mu
            atoms.weights[row, NU] += nu
        else:
            _put(atoms, kept, state, place, mu, nu)
            kept += 1
    atoms.used[0] = kept


def user_exponents(kernel: Kernel, queries: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """Minus the log of a user's kernel, checked."""
    values = kernel(queries, states)
    if not isinstance(values, torch.Tensor) or values.shape != (queries.shape[0], len(states)):
        raise InputError("kernel(x, y) must return a tensor of shape [len(x), len(y)]")
    if not is_tracing() and not ((values >= 0) & values.isfinite()).all():
        raise InputError("kernel(x, y) must be finite and never negative")
    return torch.where(values > 0, -values.double().clamp(min=1 / HUGE).log(), HUGE)


class AtomStore:
    """Lays out, grows, merges and opens an agent's atoms."""

    read, deposit = staticmethod(read), staticmethod(deposit)
    buffers = ("weights", "atom_states", "atom_places")
    weight_buffers = ("weights",)
    spread = 0.0

    def __init__(self, budget: int | None, horizon: float, prefix: str = "") -> None:
        self.budget, self.horizon, self._prefix = budget or math.inf, horizon, prefix

    def clear(self, agent: Any, rows: int = _FIRST_ROWS) -> None:
        for name, width in zip(self.buffers, (2, agent.axes.size, agent._kernel_on_actions.place_size), strict=True):
            agent.add_buffer(
                self._prefix + name, np.zeros((int(min(rows, self.budget)), width)), grows=not self._prefix
            )
        agent.add_buffer(f"{self._prefix}used", np.zeros(1, dtype=np.int64))
        agent.add_buffer(f"{self._prefix}merge_radius", np.zeros(1))

    def compiled(self, agent: Any) -> tuple[Atoms, Sums]:
        names = (*self.buffers, "used", "merge_radius")
        weights, states, places, used, radius = (agent._arrays[self._prefix + name] for name in names)
        query, exponents, boxed = np.zeros(states.shape[1]), np.zeros(len(states)), agent.actions.continuous
        address = 0
        if agent.kernel:
            self._callback = _kernel_callback(agent, query, exponents)
            address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        held = states, places, weights, used, radius
        atoms = Atoms(*held, 1 / agent._arrays["sigma"], boxed, self.horizon, address, query, exponents)
        entries = len(states) if boxed else agent.actions.count
        return atoms, Sums(
            np.zeros((entries, 2)), np.zeros((entries, places.shape[1])), np.zeros(1, dtype=np.int64), 0.5
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_callback": None}  # the callback belongs to this agent's views

    def is_full(self, agent: Any) -> bool:
        return int(agent.used) == len(agent.weights)

    def positions(self, agent: Any) -> np.ndarray:
        return agent._arrays["atom_states"][: int(agent.used)]

    def attend(self, agent: Any) -> None:
        rows = len(agent.weights)
        if not self.is_full(agent):
            return
        if rows < self.budget:
            for name in self.buffers:
                agent._resize(name, int(min(2 * rows, self.budget)))
            return
        atoms = agent._bound().value.store
        while (before := atoms.used[0]) > _KEPT * rows:
            atoms.radius[0] = max(0.1, atoms.radius[0] * 1.15)
            _merge(Packed(atoms))
            atoms.radius[0] *= 2 if atoms.used[0] == before else 1

    def contents(self, agent: Any) -> Contents:
        weights, states, places = (agent._arrays[name][: agent._arrays["used"][0]] for name in self.buffers)
        return Contents(states, places, weights)


def _kernel_callback(agent: Any, query: np.ndarray, exponents: np.ndarray) -> Any:
    kernel, states, used, device = agent.kernel, agent.atom_states, agent._arrays["used"], agent._result_like.device

    def fill() -> int:
        # An exception cannot cross compiled code, so it is reported here and raised afresh there.
        try:
            with torch.no_grad():
                found = user_exponents(kernel, torch.tensor(query[None], device=device), states[: used[0]].to(device))
            exponents[: used[0]] = found[0].cpu().numpy()
        except KeyboardInterrupt:
            return _INTERRUPTED
        except Exception:
            traceback.print_exc()
            return _FAILED
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int64)(fill)
