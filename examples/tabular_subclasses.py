"""A new tabular method by overriding `update`. Tables, exploration, checks and checkpoints are inherited."""

import sbq_envs
from sbq_torch import QLearning, Trainer, evaluate


class ExpectedSarsa(QLearning):
    def update(self, obs, action, reward, next_obs, terminated):
        row, next_row, column = self.row(obs), self.row(next_obs), self.actions.code(action)
        q, epsilon = self.tables.q, self.epsilon(self.steps)
        values = q[next_row].tolist()  # for a few numbers, quicker than NumPy
        future = 0.0 if terminated else (1 - epsilon) * max(values) + epsilon * sum(values) / len(values)
        q[row, column] += self.visit(row, column) * (reward + self.gamma * future - q[row, column])


class DoubleQLearning(QLearning):
    """Acts on `q`, which is kept at the mean of the two estimates."""

    def __init__(self, observation_space, action_space, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.add_table("first", self.initial_value)
        self.add_table("second", self.initial_value)

    def update(self, obs, action, reward, next_obs, terminated):
        row, next_row, column = self.row(obs), self.row(next_obs), self.actions.code(action)
        first, second = self.tables.first, self.tables.second
        learner, judge = (first, second) if self.rng.random() < 0.5 else (second, first)
        future = 0.0 if terminated else judge[next_row, learner[next_row].argmax()]
        learner[row, column] += self.visit(row, column) * (reward + self.gamma * future - learner[row, column])
        self.tables.q[row, column] = (first[row, column] + second[row, column]) / 2


if __name__ == "__main__":
    env = sbq_envs.make("four-room")
    for cls in (ExpectedSarsa, DoubleQLearning):
        agent = cls(env.observation_space, env.action_space, alpha=0.5, gamma=0.95, seed=0)
        Trainer(agent, env).train(60_000)
        score = evaluate(agent, env, episodes=50).returns.mean()
        print(cls.__name__, score)
        assert score > 5
