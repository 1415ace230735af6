"""SBQ on the codes of a torch encoder, with both inside one larger model.

The encoder is trained first, without rewards, to reconstruct observations from a few rounded numbers. It is then
frozen, since a table's rows must keep their meaning.
"""

import gymnasium
import numpy as np
import torch

from sbq_torch import SBQ, Trainer, evaluate

FACTORS, LEVELS, SENSORS = 2, 14, 12


def noisy_mountain_car():
    """The two true variables are hidden behind twelve noisy sensors."""
    env, mixing = gymnasium.make("MountainCar-v0"), np.random.default_rng(0).normal(size=(2, SENSORS))

    def sense(obs):
        noise = env.unwrapped.np_random.normal(size=SENSORS)
        return np.float32((obs - (-0.3, 0)) / (0.9, 0.07) @ mixing + 0.01 * noise)

    return gymnasium.wrappers.TransformObservation(env, sense, gymnasium.spaces.Box(-np.inf, np.inf, (SENSORS,)))


class Encoder(torch.nn.Module):
    """Finite scalar quantisation (Mentzer et al. 2023): squash, round, and pass gradients straight through."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = torch.nn.Linear(SENSORS, FACTORS), torch.nn.Linear(FACTORS, SENSORS)

    def levels(self, obs):
        return (LEVELS - 1) * self.encode(obs).sigmoid()

    def forward(self, obs):
        return self.levels(obs).round().long()

    def loss(self, obs):
        levels = self.levels(obs)
        rounded = levels + (levels.round() - levels).detach()
        return (self.decode(4 * rounded / (LEVELS - 1) - 2) - obs).square().mean()


class Controller(torch.nn.Module):
    """Its `state_dict` holds the encoder's weights and the agent's tables."""

    def __init__(self, action_space):
        super().__init__()
        self.encoder = Encoder()
        codes = gymnasium.spaces.MultiDiscrete([LEVELS] * FACTORS)
        settings = {"alpha": "by_visits(0.5, 1, 300)", "epsilon": 0.01, "metric": "manhattan"}
        self.agent = SBQ(codes, action_space, seed=0, **settings)

    def forward(self, obs):
        return self.agent(self.encoder(obs))


def explore(env, steps):
    """Holding each random action for a while swings the car further than dithering does."""
    rng, seen = np.random.default_rng(0), [env.reset(seed=0)[0]]
    for action in rng.integers(3, size=steps // 30).repeat(30).tolist():
        obs, _, terminated, _, _ = env.step(action)
        seen.append(env.reset()[0] if terminated else obs)
    return torch.tensor(np.array(seen))


if __name__ == "__main__":
    torch.manual_seed(0)
    env = noisy_mountain_car()
    model, data = Controller(env.action_space), explore(env, 3000)
    optimizer = torch.optim.Adam(model.encoder.parameters(), 0.02)
    for _ in range(400):
        optimizer.zero_grad()
        model.encoder.loss(data).backward()
        optimizer.step()
    model.encoder.requires_grad_(False)

    def encode(obs):
        return model.encoder(torch.from_numpy(obs)).numpy()

    coded = gymnasium.wrappers.TransformObservation(env, encode, model.agent.observation_space)
    Trainer(model.agent, coded).train(60_000)
    lengths = evaluate(model.agent, coded, episodes=20).lengths
    print(f"reached the top in {np.mean(lengths < 200):.0%} of episodes")
    assert np.mean(lengths < 200) >= 0.5

    twin = Controller(env.action_space).requires_grad_(False)
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin(data), model(data))
