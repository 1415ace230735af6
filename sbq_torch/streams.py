"""Random streams for compiled code.

A stream is one 64-bit word (SplitMix64; Steele, Lea and Flood 2014), so it fits in a buffer, travels in a
checkpoint, and costs nothing to reseed for each episode.
"""

import math
import zlib

import numpy as np

from .jit import inline, signed, unsigned

_INCREMENT = unsigned(0x9E3779B97F4A7C15)
_FIRST = unsigned(0xBF58476D1CE4E5B9)
_SECOND = unsigned(0x94D049BB133111EB)


def derive_seed(seed: int | None, purpose: str) -> int:
    """Return a 62-bit seed unrelated to those of other purposes. None draws from the operating system."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()),))
    return int(sequence.generate_state(1, np.uint64)[0]) >> 2


def new_stream(seed: int | None, purpose: str) -> np.ndarray:
    return np.array([derive_seed(seed, purpose)], dtype=np.int64)


@inline
def scramble(word: int) -> int:
    word = (word ^ (word >> unsigned(30))) * _FIRST
    word = (word ^ (word >> unsigned(27))) * _SECOND
    return word ^ (word >> unsigned(31))


@inline
def reseed(stream: np.ndarray, seed: int) -> None:
    stream[0] = signed(scramble(unsigned(seed)))


@inline
def bits(stream: np.ndarray) -> int:
    """Draw 64 random bits."""
    word = unsigned(stream[0]) + _INCREMENT
    stream[0] = signed(word)
    return scramble(word)


@inline
def uniform(stream: np.ndarray) -> float:
    """Draw from [0, 1)."""
    return float(signed(bits(stream) >> unsigned(11))) * 2.0**-53


@inline
def below(stream: np.ndarray, count: int) -> int:
    """Draw from 0, ..., count - 1, for a count of at most 2**24."""
    return signed((bits(stream) >> unsigned(24)) * unsigned(count) >> unsigned(40))


@inline
def normal(stream: np.ndarray) -> float:
    """Draw from the standard normal law (Box-Muller)."""
    return math.sqrt(-2.0 * math.log(1.0 - uniform(stream))) * math.cos(2.0 * math.pi * uniform(stream))


# A longer stream holds a script: `choose` and `happens` then follow it, and note what else they could have drawn.
DEPTH, CHANCE, SCRIPT = 1, 2, 3  # after the word: draws so far, their joint chance, and (taken, next) for each
NO_OTHER = -1


@inline
def _scripted(stream: np.ndarray) -> int:
    """Where the next draw's place in the script begins."""
    place = SCRIPT + 2 * stream[DEPTH]
    if place == len(stream):
        raise OverflowError("too many draws in one step")
    stream[DEPTH] += 1
    return place


@inline
def choose(stream: np.ndarray, chances: np.ndarray) -> int:
    """Draw a position, by chances that add up to 1."""
    last = len(chances) - 1
    if len(stream) == 1:
        left, taken = uniform(stream) - chances[0], 0
        while left >= 0.0 and taken < last:
            taken += 1
            left -= chances[taken]
        return taken
    place = _scripted(stream)
    taken = stream[place]
    while taken < last and not chances[taken]:
        taken += 1
    stream[place + 1] = taken + 1 if taken < last else NO_OTHER
    stream.view(np.float64)[CHANCE] *= chances[taken]
    return taken


@inline
def happens(stream: np.ndarray, chance: float) -> bool:
    """Draw whether something with this chance happens."""
    if len(stream) == 1:
        return uniform(stream) < chance
    if not 0.0 < chance < 1.0:
        return chance >= 1.0
    place = _scripted(stream)
    happened = stream[place] == 1
    stream[place + 1] = NO_OTHER if happened else 1
    stream.view(np.float64)[CHANCE] *= chance if happened else 1.0 - chance
    return happened
