"""Buffers that compiled code reads and writes through NumPy arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from sbq_torch.errors import InputError
from sbq_torch.storage.migrations import upgrade_state

_address = torch.Tensor.data_ptr


class _Role(NamedTuple):
    grows: bool
    layout: bool
    optional: bool  # a `state_dict` leaves it out while it is empty
    first_row: np.ndarray | None  # of a buffer with a row per environment


class Buffered(torch.nn.Module):
    """A module whose added buffers stay on the CPU, in memory that NumPy owns.

    torch can move a tensor's memory at any time, as `share_memory_` and assigning to `.data` do. Compiled code then
    still holds valid arrays, and `_follow_buffers` points it at the new memory before its next call.
    """

    def __init__(self) -> None:
        super().__init__()
        self._arrays: dict[str, np.ndarray] = {}
        self._roles: dict[str, _Role] = {}
        self._watched: tuple[list[str], list[Any], list[int]] = ([], [], [])
        self._result_like = torch.empty(0, dtype=torch.float64)  # follows `.to()`; results take its dtype and device

    def add_buffer(
        self, name: str, array: np.ndarray, *, grows: bool = False, layout: bool = False, per_env: bool = False
    ) -> None:
        """Add or replace a buffer for compiled code. It is saved, and `.to()` leaves it on the CPU with its dtype.

        grows: its first dimension changes with learning, so a `state_dict` may bring another length.
        layout: it says what the others mean, so a `state_dict` must agree with it.
        per_env: `array` is one environment's value. The buffer has a first axis more, with a row for each `env_index`.
        """
        array, old = np.asarray(array), self._roles.get(name)
        role = _Role(grows or per_env, layout, False, array.copy() if per_env else None)
        is_alike = (
            old
            and (*old[:3], old.first_row is not None) == (*role[:3], per_env)
            and self._arrays[name].ndim == array.ndim + per_env
        )
        if not is_alike and name in (*dir(type(self)), *vars(self), *self._buffers):
            raise InputError(f"every {type(self).__name__} has its own {name}; give your buffer another name")
        self._roles[name] = role
        self._hold(name, np.repeat(array[None], len(self._arrays.get(name, [0])), axis=0) if per_env else array)

    def _add_optional_buffer(self, name: str, array: np.ndarray) -> None:
        self._roles[name] = _Role(grows=True, layout=False, optional=True, first_row=None)
        self._hold(name, array)

    def _drop_buffers(self, names: set[str]) -> None:
        for name in names:
            del self._arrays[name], self._roles[name], self._buffers[name]
        self._forget_views()

    def _hold(self, name: str, array: np.ndarray) -> None:
        self._arrays[name] = array
        super().register_buffer(name, torch.from_numpy(array))
        self._forget_views()

    def _resize(self, name: str, rows: int, fill: Any = 0) -> None:
        old = self._arrays[name][:rows]
        new = np.zeros((rows, *old.shape[1:]), dtype=old.dtype)  # zeroed memory costs nothing until it is written
        new[: len(old)] = old
        if np.any(fill):
            new[len(old) :] = fill
        self._hold(name, new)

    def _make_room_for_env(self, index: int) -> None:
        for name, role in self._roles.items():
            if role.first_row is not None and len(self._arrays[name]) <= index:
                self._follow_buffers()
                self._resize(name, index + 1, role.first_row)

    def _envs_known(self) -> int:
        return max(
            (len(self._arrays[name]) for name, role in self._roles.items() if role.first_row is not None), default=1
        )

    def _clear_env_buffers(self) -> None:
        for name, role in self._roles.items():
            if role.first_row is not None:
                self._arrays[name][:] = role.first_row

    def _forget_views(self, buffers_changed: bool = True) -> None:
        """Drop whatever was built from the settings and the arrays. Subclasses add their own."""
        names = [name for name, array in self._arrays.items() if array.size]
        self._watched = (
            names,
            [self._buffers[name] for name in names],
            [self._arrays[name].ctypes.data for name in names],
        )

    def _follow_buffers(self) -> None:
        names, tensors, addresses = self._watched
        if [*map(_address, tensors)] != addresses:
            for name, tensor, address in zip(names, tensors, addresses, strict=True):
                if _address(tensor) != address:
                    self._arrays[name] = self._as_array(name, tensor)
                    tensor.data = torch.from_numpy(self._arrays[name])
            self._forget_views()

    def _as_array(self, name: str, tensor: torch.Tensor) -> np.ndarray:
        """Shared memory is used in place, since it never moves again. Anything else is copied."""
        ours, skip = self._arrays[name], int(self._roles[name].grows)
        if tensor.ndim != ours.ndim or tensor.shape[skip:] != ours.shape[skip:]:
            raise InputError(f"{name} needs shape {ours.shape}, not {tuple(tensor.shape)}")
        copies = not (tensor.is_cpu and tensor.is_shared())
        return tensor.detach().cpu().numpy().astype(ours.dtype, order="C", copy=copies)

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        if name not in vars(self).get("_arrays", ()) or tensor is None:
            super().register_buffer(name, tensor, persistent)
        elif tensor is not self._buffers[name]:  # assigning to a buffer comes through here
            self._follow_buffers()
            self._hold(name, self._as_array(name, tensor))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        held = {name: self._buffers[name] for name in self._arrays}
        self._buffers.update(dict.fromkeys(held))
        try:
            super()._apply(fn, recurse)
            self._result_like = fn(self._result_like)
        finally:
            self._buffers.update(held)
        self._forget_views(buffers_changed=False)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Arrays travel by value, where tensors sent to another process would be shared with it."""
        self._follow_buffers()
        self._forget_views()
        return super().__getstate__() | {"_buffers": self._buffers | dict.fromkeys(self._arrays), "_watched": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._arrays = {name: np.require(array, requirements=["C", "W"]) for name, array in self._arrays.items()}
        self._buffers.update({name: torch.from_numpy(array) for name, array in self._arrays.items()})
        self._forget_views()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._arrays:
            tensor = destination[prefix + name]
            if self._roles[name].optional and not len(tensor):
                del destination[prefix + name]
            elif not keep_vars:
                destination[prefix + name] = tensor.clone()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._follow_buffers()
        upgrade_state(state, prefix)
        theirs = {key[len(prefix) :]: state[key] for key in state if key.startswith(prefix)}
        theirs = {name: tensor for name, tensor in theirs.items() if "." not in name}
        if theirs.keys() & self._arrays.keys():
            self._check_state(theirs, prefix)
            for name, ours in self._arrays.items():
                if name in theirs or self._roles[name].optional:
                    tensor = theirs[name].detach().cpu() if name in theirs else torch.from_numpy(ours[:0])
                    self._hold(name, tensor.numpy().astype(ours.dtype, order="C"))
                    state[prefix + name] = self._buffers[name]
        super()._load_from_state_dict(state, prefix, *args)
        self._forget_views()

    def _check_state(self, theirs: dict[str, torch.Tensor], prefix: str) -> None:
        """Refuse the state of another kind of agent, space or kernel, before any of it is taken."""
        missing = {name for name in self._arrays.keys() - theirs.keys() if not self._roles[name].optional}
        odd = missing | theirs.keys() - {*self._buffers, *self._parameters, "_extra_state"}
        if odd and any(role.layout for role in self._roles.values()):  # tables are of no use apart
            raise InputError(f"this state is not from a {type(self).__name__}: they differ in {prefix}{min(odd)}")
        for name in self._arrays.keys() & theirs.keys():
            ours, role, skip = self.get_buffer(name), self._roles[name], int(self._roles[name].grows)
            fits = theirs[name].ndim == ours.ndim and theirs[name].shape[skip:] == ours.shape[skip:]
            if not fits or (role.layout and not torch.equal(theirs[name].cpu(), ours)):
                raise InputError(f"this state is for other spaces or settings: {prefix}{name} does not match")
