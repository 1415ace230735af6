"""Tasks whose observations hide a small state, and an encoder for each."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class Sensors(gymnasium.ObservationWrapper):
    """Each sensor reads a random mix of the state's axes and of some signals that mean nothing, plus noise."""

    def __init__(self, env, units, sensors=100, distractions=16, noise=0.1):
        super().__init__(env)
        self._units, self._distractions, self._noise = np.array(units), distractions, noise
        sources = len(units) + distractions
        self._mix = np.random.default_rng(0).normal(size=(sensors, sources)) / np.sqrt(sources)
        self.observation_space = spaces.Box(-np.inf, np.inf, (sensors,))

    def observation(self, observation):
        sources = np.concatenate([observation / self._units, self.np_random.normal(size=self._distractions)])
        return (self._mix @ sources + self._noise * self.np_random.normal(size=len(self._mix))).astype(np.float32)


def sensed_pole():
    return Sensors(gymnasium.make("CartPole-v1"), units=[1.0, 0.6, 0.1, 0.9])


class Catch(gymnasium.Env):
    """Move a bat under a falling ball, on a speckled picture of 16 by 16. A catch pays 1, and a miss -1."""

    SIDE, ZOOM = 8, 2

    def __init__(self):
        self.observation_space = spaces.Box(0, 255, (3, self.SIDE * self.ZOOM, self.SIDE * self.ZOOM), np.uint8)
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._height, (self._bat, self._ball) = 0, self.np_random.integers(self.SIDE, size=2).tolist()
        return self._picture(), {}

    def step(self, action):
        self._height, self._bat = self._height + 1, min(max(self._bat + action - 1, 0), self.SIDE - 1)
        landed = self._height == self.SIDE - 1
        return self._picture(), landed * (1.0 if self._bat == self._ball else -1.0), landed, False, {}

    def _picture(self):
        picture = self.np_random.integers(64, size=self.observation_space.shape, dtype=np.uint8)
        places = self.ZOOM * np.array([[self.SIDE - 1, self._bat], [self._height, self._ball]])
        for channel, (row, column) in enumerate(places):
            picture[channel, row : row + self.ZOOM, column : column + self.ZOOM] = 255
        return picture


def dense_encoder():
    return torch.nn.Sequential(torch.nn.Linear(100, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16))


class Brightness(torch.nn.Module):
    def forward(self, pictures):
        return pictures / 255


def picture_encoder():
    layers = Brightness(), torch.nn.Conv2d(3, 8, 4, stride=2, padding=1), torch.nn.ReLU(), torch.nn.Flatten()
    return torch.nn.Sequential(*layers, torch.nn.Linear(8 * 8 * 8, 32))
