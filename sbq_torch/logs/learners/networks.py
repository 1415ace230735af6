"""DQN, SAC and QMeasure behind an encoder: fitted Q-iteration on their own networks (Ernst and others 2005)."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sbq_torch.agents.caution import Caution
from sbq_torch.agents.q_measure.features.scale import scale_of

from ..habits import Doubt, Habits
from ..rows import Log
from .fitted import Onward, Probe, horizon_of, take_in

_HORIZONS, _FEWEST_ROUNDS = 4, 20
_BATCH, _BATCHES = 256, 8  # in a round, whose targets are formed together
_RATE = 2e-3


class Network:
    """An agent's values as this loop trains them: measured from a level, in a unit."""

    def __init__(self, agent: Any, log: Log) -> None:
        self.agent, self.log = agent, log
        agent._arrays["step_count"][0] = log.size
        steps = 1 / (1 - agent.gamma * (1 - log.terminated.mean()))  # that a state can look forward to
        self.level = log.rewards.mean() * steps
        self.unit = math.hypot(log.rewards.std() * math.sqrt(steps), self.level * log.terminated.any()) or 1.0

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        raise NotImplementedError

    def among(self, vectors: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        """[rows, choices, estimates], for codes of shape [rows, choices, axes]."""
        raise NotImplementedError

    def imitation(self, vectors: torch.Tensor, chosen: torch.Tensor) -> Any:
        """The loss of an actor, if there is one."""
        return 0.0

    def finish(self) -> None:
        """Have the agent's network give the values themselves."""
        raise NotImplementedError

    def _restate(self, layer: Any) -> None:
        layer.weight.data *= self.unit
        layer.bias.data = layer.bias.data * self.unit + self.level


class OfDQN(Network):
    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return self.agent.networks.q_net.parameters()

    def among(self, vectors: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        network = self.agent.networks.q_net
        return network.q_net(network.features_extractor(vectors)).gather(1, codes[..., 0].long())[..., None]

    def finish(self) -> None:
        networks = self.agent.networks
        self._restate(networks.q_net.q_net[-1])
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

    def finish(self) -> None:
        networks = self.agent.networks
        for critic in networks.critic.q_networks:
            self._restate(critic[-1])
        networks.critic_target.load_state_dict(networks.critic.state_dict())


class OfEncoder(Network):
    def parameters(self) -> Iterator[torch.nn.Parameter]:
        return self.agent.network.parameters()

    def among(self, vectors: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        parts = self.agent.network.train(torch.is_grad_enabled())(vectors)
        return self.agent._keeper.in_torch.among(parts.cpu(), codes.cpu().double())[..., None].to(parts.device)

    def finish(self) -> None:
        take_in(self.agent, self.log)
        scale = scale_of(self.agent)[0]
        self.agent.network.eval().restate(self.unit / scale.unit, (self.level - scale.level) / scale.unit)


class _Round:
    """Some rows on the network's device, with their targets as the network gives them now."""

    def __init__(self, network: Network, rows: Log, habits: Habits, doubt: Doubt) -> None:
        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, device=network.agent._result_like.device)

        onward, self._network = Onward(rows, habits), network
        self._here, self._there = tensor(rows.obs), tensor(rows.next_obs)
        self._codes, choices = (
            tensor(rows.actions.reshape(rows.size, 1, -1)),
            tensor(onward.choices).expand(rows.size, -1, -1),
        )
        with torch.no_grad():
            parts = zip(self._there.split(_BATCH), choices.split(_BATCH), strict=True)
            values = torch.cat([network.among(*part) for part in parts]).mean(dim=2).cpu().numpy()
        values = values - onward.penalties(doubt)
        futures = np.where(rows.terminated, 0.0, network.level + network.unit * values.max(axis=1))
        self._targets = tensor((rows.rewards + network.agent.gamma * futures - network.level) / network.unit)
        self._chosen = choices[torch.arange(rows.size), tensor(values.argmax(axis=1))]
        self.batches = torch.arange(rows.size).split(_BATCH)

    def errors(self, batch: torch.Tensor) -> torch.Tensor:
        return self._targets[batch, None] - self._network.among(self._here[batch], self._codes[batch])[:, 0]

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return self.errors(batch).square().mean() + self._network.imitation(self._there[batch], self._chosen[batch])


def learn(network: Network, log: Log, habits: Habits) -> Caution:
    agent, probe, doubt = network.agent, Probe(log, habits), Doubt()
    rounds = max(horizon_of(agent), _FEWEST_ROUNDS)
    optimizer = torch.optim.Adam(network.parameters(), _RATE, fused=True)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _HORIZONS * rounds)
    with agent.seeded_torch(), torch.enable_grad():
        for _ in range(_HORIZONS):
            for _ in range(rounds):
                rows = _Round(network, log.take(agent.rng.integers(log.size, size=_BATCH * _BATCHES)), habits, doubt)
                for batch in rows.batches:
                    rows.loss(batch).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                rates.step()
            with torch.no_grad():
                rows = _Round(network, probe.rows, habits, doubt)
                errors = torch.cat([rows.errors(batch).mean(dim=1) for batch in rows.batches]).cpu().numpy()
            doubt = probe.doubt(errors, math.sqrt(log.size))  # about as many regions as each has rows
    network.finish()
    return habits.caution(doubt, network.unit)
