"""A neural agent with its own optimiser, on any device, that resumes exactly."""

import tempfile

import torch

import sbq_envs
from sbq_torch import Agent, Features, Trainer, evaluate


class OnlineQNetwork(Agent):
    """`act` is inherited: it explores on the values from `forward`."""

    def __init__(self, observation_space, action_space, learning_rate=0.01, device="cpu", **settings):
        super().__init__(observation_space, action_space, **settings)
        features = Features(self.axes)
        with self.seeded_torch():
            self.network = torch.nn.Sequential(features, torch.nn.Linear(features.size, self.actions.count))
        self.to(device)
        self.optimizer = torch.optim.Adam(self.parameters(), learning_rate)  # saved, since it is an attribute

    def forward(self, obs):
        return self.network(obs)

    def update(self, obs, action, reward, next_obs, terminated):
        values, next_values = self([obs, next_obs])
        target = reward + (0.0 if terminated else self.gamma * next_values.max().item())
        self.optimizer.zero_grad()
        (values[self.actions.code(action)] - target).square().backward()
        self.optimizer.step()


def train(run_dir, steps):
    env = sbq_envs.make("dna-promoter", targets=["TAT"])
    agent = OnlineQNetwork(env.observation_space, env.action_space, gamma=0.7, epsilon=0.3, seed=0)
    return Trainer(agent, env, run_dir).train(steps)


if __name__ == "__main__":
    whole = train(None, 2000)
    with tempfile.TemporaryDirectory() as folder:
        train(folder, 700)
        resumed = train(folder, 1300)
    score = evaluate(resumed.agent, resumed.env).returns.mean()
    print("mean return:", score)
    assert score > 0.8 and torch.equal(resumed.agent.network[1].weight, whole.agent.network[1].weight)
