"""Your own environment and your own agent in the compiled loop."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sbq_torch import CompiledAgent, CompiledEnv, Dynamics, Rules, Trainer, evaluate
from sbq_torch.exploration import Policy, acting_on
from sbq_torch.jit import inline
from sbq_torch.streams import uniform


class Costs(NamedTuple):
    repair: float
    wear_chance: float


@inline
def reset(costs, state, stream):
    state[0] = 0


@inline
def step(costs, state, action, stream):
    """A machine earns less as it wears. Action 1 repairs it."""
    if action == 1:
        state[0] = 0
        return -costs.repair, False
    reward = 1.0 - state[0] / 9
    state[0] = min(state[0] + (uniform(stream) < costs.wear_chance), 9)
    return reward, False


class Machine(CompiledEnv):
    dynamics = Dynamics(reset, step)

    def __init__(self, repair=1.0, wear_chance=0.3):
        state, costs = np.zeros(1, dtype=np.int64), Costs(repair, wear_chance)
        super().__init__(spaces.Discrete(10), spaces.Discrete(2), state=state, params=costs, max_steps=100)


class State(NamedTuple):
    policy: Policy
    q: np.ndarray
    gamma: float


@inline
def q_values(agent, obs, out):
    for action in range(len(out)):
        out[action] = agent.q[int(obs[0]), action]


@inline
def update(agent, obs, action, reward, next_obs, terminated):
    """Hysteretic Q-learning: slower to believe bad news."""
    future = 0.0 if terminated else agent.q[int(next_obs[0])].max()
    error = reward + agent.gamma * future - agent.q[int(obs[0]), action]
    agent.q[int(obs[0]), action] += (0.02 if error > 0 else 0.015) * error
    return True


class Hysteretic(CompiledAgent):
    rules = Rules(acting_on(q_values), update, q_values)

    def __init__(self, observation_space, action_space, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.add_buffer("q", np.zeros((observation_space.n, self.actions.count)))

    def compiled_state(self):
        return State(self.policy, self.q.numpy(), self.gamma)


if __name__ == "__main__":
    env = Machine()
    agent = Hysteretic(env.observation_space, env.action_space, gamma=0.95, seed=0)
    trainer = Trainer(agent, env).train(2_000_000)
    score = evaluate(agent, env).returns.mean()
    print(f"mean return {score:.1f}, at {trainer.steps / trainer.cpu_seconds:,.0f} steps per second")
    assert trainer.compiled and score > 60
