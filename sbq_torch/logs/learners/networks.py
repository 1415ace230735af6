"""DQN, SAC and QMeasure behind an encoder: fitted Q-iteration on their own networks (Ernst and others 2005)."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sbq_torch.agents.caution import Caution
from sbq_torch.agents.q_measure.features.scale import note_rewards, scale_of

from ..habits import Habits
from ..rows import Log
from .fitted import Onward, as_block, horizon_of

_HORIZONS, _FEWEST_ROUNDS = 4, 100
_BATCH, _BATCHES = 256, 8  # in a round, whose targets are formed together
_RATE = 2e-3


class Network:
    """An agent's values as this loop trains them: measured from a level, in a unit."""

    def __init__(self, agent: Any, log: Log) -> None:
        self.agent, self.log = agent, log
        agent._arrays["step_count"][0] = log.size

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        raise NotImplementedError

    def among(self, vectors: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        """[rows, choices, estimates], for codes of shape [rows, choices, axes]."""
        raise NotImplementedError

    def imitation(self, vectors: torch.Tensor, chosen: torch.Tensor) -> Any:
        """The loss of an actor, if there is one."""
        return 0.0

    def finish(self, level: float, unit: float) -> None:
        """Have the agent's network give the values themselves."""
        raise NotImplementedError


def _restate(layer: Any, level: float, unit: float) -> None:
    layer.weight.data *= unit
    layer.bias.data = layer.bias.data * unit + level


class OfDQN(Network):
    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return self.agent.networks.q_net.parameters()

    def among(self, vectors: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        network = self.agent.networks.q_net
        return network.q_net(network.features_extractor(vectors)).gather(1, codes[..., 0].long())[..., None]

    def finish(self, level: float, unit: float) -> None:
        networks = self.agent.networks
        _restate(networks.q_net.q_net[-1], level, unit)
        networks.q_net_target.load_state_dict(networks.q_net.state_dict())
        self.agent._arrays["actions_tried"][self.log.actions] = True


class OfSAC(Network):
    """Its actor learns the cautious choices, so that training can go on from them."""

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return self.agent._in_box.parameters()

    def among(self, vectors: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        return self.agent._in_box.critics(vectors, codes)

    def imitation(self, vectors: torch.Tensor, chosen: torch.Tensor) -> Any:
        return (self.agent._in_box.layers(vectors) - self.agent._in_box.to_unit(chosen)).square().mean()

    def finish(self, level: float, unit: float) -> None:
        networks = self.agent.networks
        for critic in networks.critic.q_networks:
            _restate(critic[-1], level, unit)
        networks.critic_target.load_state_dict(networks.critic.state_dict())


class OfEncoder(Network):
    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return self.agent.network.parameters()

    def among(self, vectors: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        parts = self.agent.network.train(torch.is_grad_enabled())(vectors)
        return self.agent._keeper.in_torch.among(parts.cpu(), codes.cpu())[..., None].to(parts.device)

    def finish(self, level: float, unit: float) -> None:
        note_rewards(self.agent, as_block(self.agent, self.log))
        scale = scale_of(self.agent)[0]
        self.agent.network.eval().restate(unit / scale.unit, (level - scale.level) / scale.unit)


def _level_and_unit(log: Log, gamma: float) -> tuple[float, float]:
    steps = 1 / (1 - gamma * (1 - log.terminated.mean()))  # that a state can look forward to
    level = log.rewards.mean() * steps
    return level, math.hypot(log.rewards.std() * math.sqrt(steps), level * log.terminated.any()) or 1.0


def learn(network: Network, log: Log, habits: Habits) -> Caution:
    agent, (level, unit) = network.agent, _level_and_unit(log, network.agent.gamma)
    rounds, noise = max(_HORIZONS * horizon_of(agent), _FEWEST_ROUNDS), 0.0
    optimizer = torch.optim.Adam(network.parameters(), _RATE, fused=True)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, rounds)

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=agent._result_like.device)

    with agent.seeded_torch():
        for _ in range(rounds):
            rows = log.take(agent.rng.integers(log.size, size=_BATCH * _BATCHES))
            onward, there = Onward(rows, habits), tensor(rows.next_obs)
            choices = tensor(onward.choices).expand(rows.size, -1, -1)
            with torch.no_grad():
                values = onward.cautious(network.among(there, choices).mean(dim=2).cpu().numpy(), noise)
            futures = np.where(rows.terminated, 0.0, level + unit * values.max(axis=1))
            targets = tensor((rows.rewards + agent.gamma * futures - level) / unit)
            here, codes = tensor(rows.obs), tensor(rows.actions.reshape(rows.size, 1, -1).astype(float))
            chosen = choices[torch.arange(rows.size), tensor(values.argmax(axis=1))]
            with torch.enable_grad():
                for batch in torch.arange(rows.size).chunk(_BATCHES):
                    error = (network.among(here[batch], codes[batch])[:, 0] - targets[batch, None]).square().mean()
                    optimizer.zero_grad()
                    (error + network.imitation(there[batch], chosen[batch])).backward()
                    optimizer.step()
            rates.step()
            noise = math.sqrt(
                error.item() / math.sqrt(log.size)
            )  # it tells apart about as many regions as each has rows
    optimizer.zero_grad()
    network.finish(level, unit)
    return habits.caution(noise * unit)
