"""Mutate a DNA sequence into a promoter motif.

Observation: one base per position (A, C, G, T are 0 to 3). Action a adds a % 3 + 1, modulo 4, at position a // 3.
Reaching a target pays 1 and terminates; other steps pay 0. The start is uniform over the other sequences.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sbq_torch.errors import InputError, whole
from sbq_torch.jit import inline, signed, unsigned
from sbq_torch.spaces.metric import Metric
from sbq_torch.streams import bits
from sbq_torch.tasks.compiled import CompiledEnv, Dynamics
from sbq_torch.tasks.enumeration import all_states
from sbq_torch.tasks.model import FiniteModel

from . import drawing
from .task import MAX_MODEL_ENTRIES, once_per_task, successors

BASES = "ACGT"
MOTIFS = ("TATAAT", "TATAAA", "TATATT", "TAAAAT")
_MAX_LENGTH = 31
_TAIL = 4**6 - 1


class Params(NamedTuple):
    length: int
    targets: np.ndarray  # like the state, two bits per base, first base highest
    tails: np.ndarray  # whether any target ends in these six bases, which rules out most sequences at a glance


@inline
def is_target(params: Params, sequence: int) -> bool:
    if params.tails[sequence & _TAIL]:
        for target in params.targets:
            if target == sequence:
                return True
    return False


@inline
def reset(params: Params, state: np.ndarray, stream: np.ndarray) -> None:
    state[0] = params.targets[0]
    while is_target(params, state[0]):
        state[0] = bits(stream) >> unsigned(64 - 2 * params.length)


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    position = signed(np.uint32(action) // np.uint32(3))
    shift = 2 * (params.length - 1 - position)
    base = state[0] >> shift
    state[0] ^= ((base ^ (base + action - 3 * position + 1)) & 3) << shift
    found = is_target(params, state[0])
    return 1.0 if found else 0.0, found


@inline
def observe(params: Params, state: np.ndarray, obs: np.ndarray) -> None:
    sequence = state[0]
    for position in range(len(obs)):
        obs[position] = sequence >> 2 * (len(obs) - 1 - position) & 3


class DnaPromoter(CompiledEnv):
    """Mutate a DNA sequence into a promoter motif.

    `length` defaults to that of the `targets`, and the targets to the TATA-box motifs, repeated to that length.
    """

    dynamics = Dynamics(reset, step, observe)
    metric = Metric("hamming")

    def __init__(
        self,
        length: int | None = None,
        targets: Sequence[str] | None = None,
        max_steps: int | None = 20,
        render_mode: str | None = None,
    ) -> None:
        if targets is not None and (not isinstance(targets, list | tuple) or not targets):
            raise InputError(f"targets must be a list of sequences, such as ['TATAAT'], not {targets!r}")
        length = whole("length", len(str((targets or MOTIFS)[0])) if length is None else length, 1, _MAX_LENGTH)
        self.targets = [str(target).upper() for target in targets or [(motif * 6)[:length] for motif in MOTIFS]]
        for number, target in enumerate(self.targets):
            if len(target) != length:
                raise InputError(f"target {number} ({target!r}) has {len(target)} bases, but the length is {length}")
            for position, base in enumerate(target):
                if base not in BASES:
                    raise InputError(f"target {number} has {base!r} at position {position}; use A, C, G or T")
        codes = np.unique([int(target.translate(str.maketrans(BASES, "0123")), 4) for target in self.targets])
        if len(codes) == 4**length:
            raise InputError("every sequence is a target, so there is nowhere to start")
        super().__init__(
            spaces.MultiDiscrete([4] * length),
            spaces.Discrete(3 * length),
            state=np.zeros(1, dtype=np.int64),
            params=Params(length, codes, np.isin(np.arange(_TAIL + 1), codes & _TAIL)),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    @once_per_task
    def finite_model(self) -> FiniteModel | None:
        length = self.params.length
        if 4**length * self.actions.count > MAX_MODEL_ENTRIES:
            return None
        moves = successors(self, self.params, all_states(4**length))
        return moves._replace(states=all_states(*[4] * length)).model(
            self, ~np.isin(moves.states[:, 0], self.params.targets)
        )

    def draw(self) -> np.ndarray:
        bases = np.base_repr(self.state[0], 4).zfill(self.params.length).translate(str.maketrans("0123", BASES))
        nearest = min(self.targets, key=lambda target: sum(a != b for a, b in zip(target, bases, strict=True)))
        canvas = drawing.Canvas(max(len(bases), 3), 2.2)
        colours = dict(zip(BASES, (drawing.GREEN, drawing.BLUE, drawing.ORANGE, drawing.RED), strict=True))
        for position, (base, wanted) in enumerate(zip(bases, nearest, strict=True)):
            canvas.box(position, 0, colours[base])
            canvas.text(position + 0.5, 0.5, base, 0.6, drawing.PAPER)
            canvas.text(position + 0.5, 1.35, wanted, 0.45, drawing.INK if base == wanted else drawing.RED)
        canvas.text(max(len(bases), 3) / 2, 1.9, "nearest target", 0.3)
        return canvas.pixels()
