"""Watkins's Q(lambda). Each environment of a vector has its own trace, which ends with its episode."""

import gymnasium
import numpy as np

from sbq_torch import QLearning, Trainer, evaluate


class QLambda(QLearning):
    def __init__(self, observation_space, action_space, decay=0.7, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.weights = (self.gamma * decay) ** np.arange(10)
        self.add_buffer("trace", np.full((10, 2), -1), per_env=True)  # the latest (row, action) pairs, newest first
        self.add_buffer("allowed", np.ones(self.actions.count, dtype=bool), per_env=True)

    def update(self, obs, action, reward, next_obs, terminated, next_mask=None):
        row, next_row, column = self.row(obs), self.row(next_obs), self.actions.code(action)
        q, trace, allowed = self.tables.q, self.trace.numpy()[self.env_index], self.allowed.numpy()[self.env_index]
        trace[1:] = trace[:-1] if q[row, column] >= q[row, allowed].max() else -1  # exploring cuts the trace
        trace[0], allowed[:] = (row, column), True if next_mask is None else next_mask
        error = reward + (0.0 if terminated else self.gamma * q[next_row, allowed].max()) - q[row, column]
        pairs = trace[trace[:, 0] >= 0]
        q[tuple(pairs.T)] += self.visit(row, column) * error * self.weights[: len(pairs)]

    def end_episode(self, terminated):
        self.trace[self.env_index] = -1


if __name__ == "__main__":
    envs = gymnasium.make_vec("CliffWalking-v1", 4, max_episode_steps=200)
    agent = QLambda(envs.single_observation_space, envs.single_action_space, alpha=0.5, epsilon=0.1, seed=0)
    Trainer(agent, envs).train(12_000)
    score = evaluate(agent, gymnasium.make("CliffWalking-v1"), episodes=1).returns.mean()
    print("return:", score)
    assert score >= -17
