"""Logs from sensible but imperfect policies, and the true discounted return of any policy on their tasks."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import numba
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import sbq_envs
from sbq_torch.jit import Packed
from sbq_torch.spaces.actions import Actions
from sbq_torch.streams import new_stream

GAMMA = 0.99
SLIPS = 0.2  # the share of the logged actions that are drawn at random
_LANES, _STEPS, _TAIL = 1000, 400, 100  # for a return by simulation


class Logged(NamedTuple):
    env: str
    rule: Callable  # observations -> codes: what a careful person without a model might do
    settings: dict | None = None
    exact: bool = False  # whether its model is small enough to solve


def up_to(level, most=10):
    return lambda obs: (level - obs.sum(axis=1)).clip(0, most).astype(int)


def first_stopped(obs):
    return np.where(obs.all(axis=1), obs.shape[1], obs.argmin(axis=1))


def top_up(obs):
    return (np.array([8.0, 7.0]) - obs).clip(0, 8)


TASKS = {
    "lost-sales": Logged("lost-sales", up_to(27), exact=True),
    "criss-cross": Logged("criss-cross", lambda obs: (obs[:, 1] > obs[:, 0]).astype(int), exact=True),
    "sysadmin": Logged("sysadmin", first_stopped, exact=True),
    "perishable": Logged("perishable", up_to(6), exact=True),
    "lost-sales, lead time 6": Logged("lost-sales", up_to(44), {"lead_time": 6}),
    "sysadmin, 20 machines": Logged("sysadmin", first_stopped, {"machines": 20}),
    "inventory": Logged("inventory", lambda obs: top_up(obs).round().astype(int) @ [9, 1]),
    "inventory, Box": Logged("inventory", top_up, {"continuous": True}),
    "CartPole": Logged("CartPole-v1", lambda obs: (obs[:, 2] + 0.05 * obs[:, 3] > 0).astype(int)),
}
OPERATIONS = [name for name, logged in TASKS.items() if logged.exact]


@functools.cache
def task(name):
    return sbq_envs.make(TASKS[name].env, **TASKS[name].settings or {})


class _World(NamedTuple):
    params: tuple
    states: np.ndarray
    stream: np.ndarray


@functools.cache
def _for_all_lanes(dynamics):
    reset, step = dynamics.reset, dynamics.step

    @numba.njit
    def reset_all(world):
        for state in world.states:
            reset(world.params, state, world.stream)

    @numba.njit
    def step_all(world, codes, rewards):
        for lane in range(len(codes)):
            rewards[lane] = step(world.params, world.states[lane], codes[lane], world.stream)[0]

    return reset_all, step_all


def _lanes(name, count, seed):
    """The first observations of episodes side by side, and codes -> (observations, rewards, terminated)."""
    env = task(name)
    if not hasattr(env, "dynamics"):
        vector = gymnasium.make_vec(TASKS[name].env, count, max_episode_steps=10**6)
        return vector.reset(seed=seed)[0], lambda codes: vector.step(codes)[:3]
    states, (reset_all, step_all) = np.tile(env.state, (count, 1)), _for_all_lanes(env.dynamics)
    reset_all(world := Packed(_World(env.params, states, new_stream(seed, "log"))))

    def step(codes):
        step_all(world, codes, rewards := np.zeros(count))
        return states.astype(env.observation_space.dtype), rewards, np.zeros(count, bool)

    return states.astype(env.observation_space.dtype), step


def play(name, policy, lanes, steps, seed):
    """Yield each step's (obs, codes, rewards, next_obs, terminated), and whether each episode was still going."""
    (obs, step), going = _lanes(name, lanes, seed), np.ones(lanes, bool)
    for _ in range(steps):
        codes = policy(obs)
        next_obs, rewards, terminated = step(codes)
        yield obs, codes, rewards, next_obs, terminated, going
        obs, going = next_obs, going & ~terminated
        if not going.any():
            return


def logged_policy(name, seed, slips=SLIPS):
    actions, rng = Actions(task(name).action_space), np.random.default_rng(seed)

    def policy(obs):
        codes, slipped = TASKS[name].rule(obs), rng.random(len(obs)) < slips
        box = actions.axes.low, actions.axes.high, codes[slipped].shape
        codes[slipped] = rng.uniform(*box) if actions.continuous else rng.integers(actions.count, size=slipped.sum())
        return codes

    return policy


def make_log(name, rows, seed, slips=SLIPS):
    """The columns for `fit_log`, episode by episode."""
    env, policy = task(name), logged_policy(name, seed, slips)
    length, lanes = getattr(env, "max_steps", 500), 0
    while lanes == 0 or going.sum() < rows:  # noqa: F821
        lanes = 4 * lanes or -(-rows // length)
        *columns, going = (
            np.stack(part, axis=1) for part in zip(*play(name, policy, lanes, length, seed), strict=True)
        )
    obs, codes, rewards, next_obs, terminated = (column[going][:rows] for column in columns)
    return obs, Actions(env.action_space).batch(codes), rewards, next_obs, terminated, going.nonzero()[0][:rows]


def true_return(name, policy):
    """Of a function from observations to codes. The steps past those played are taken to pay as the last ones did."""
    if TASKS[name].exact:
        model = task(name).finite_model()
        return _solved(name, np.eye(model.shape[1])[policy(model.observations)])
    paid = np.array([np.mean(rewards * going) for _, _, rewards, _, _, going in play(name, policy, _LANES, _STEPS, 0)])
    tail = paid[-_TAIL:].mean() * GAMMA**_STEPS / (1 - GAMMA) if len(paid) == _STEPS else 0.0
    return float(paid @ GAMMA ** np.arange(len(paid)) + tail)


def agents_return(name, agent):
    return true_return(name, lambda obs: agent.actions.codes(agent.predict(obs, deterministic=True)[0]))


@functools.cache
def logged_return(name, slips=SLIPS):
    if not TASKS[name].exact:
        return true_return(name, logged_policy(name, 0, slips))
    model = task(name).finite_model()
    return _solved(
        name, slips / model.shape[1] + (1 - slips) * np.eye(model.shape[1])[TASKS[name].rule(model.observations)]
    )


def _solved(name, chances):
    chain = task(name).finite_model()._chain(chances)
    onward = scipy.sparse.csr_array((chain.chance, chain.next_state, chain.first), (len(chain.start),) * 2)
    system = scipy.sparse.eye_array(len(chain.start)) - GAMMA * onward
    return float(chain.start @ scipy.sparse.linalg.lgmres(system, chain.mean, rtol=1e-9)[0])
