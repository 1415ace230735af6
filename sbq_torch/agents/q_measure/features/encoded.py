"""A torch module in front of the kernel, trained end to end by the TD error on each block of transitions.

The encoder moves the points that the measures rest on, so sums over old transitions would go stale. Instead q's weights
are learned with the encoder, by gradient steps towards multi-step returns. Normalising the encoder's output keeps that
stable without replay or a target network (Gallici and others 2025).
"""

from typing import Any

import numpy as np
import torch

from sbq_torch.errors import InputError

from ..store import Measures
from . import block
from .block import DUE, WAITING, Block
from .frozen import FromParts
from .keeper import InFeatureSpace
from .network import Network
from .rule import State
from .scale import note_rewards
from .waves import Waves

_BLOCK, _PASSES, _BATCHES = 256, 4, 4
_MAX_NORM = 10.0  # of a gradient
_RATE_DELAY, _LEAST_RATE = 10_000, 0.1  # the learning rate halves in this many steps, and ends at this share


class FrozenNetwork(FromParts):
    """It shares the agent's network."""

    def __init__(self, state: State, network: Network) -> None:
        super().__init__(state)
        self.network = network

    def parts(self, vectors: torch.Tensor) -> torch.Tensor:
        return _at_rest(self.network)(vectors)


def _at_rest(network: Network) -> Network:
    """Layers such as dropout are active only during gradient steps."""
    return network.eval() if network.training else network


class Encoded(InFeatureSpace):
    def __init__(self, agent: Any) -> None:
        if agent.bandwidth is not None:
            raise InputError("an encoder's output is normalised, so it has no bandwidth; use bandwidth_scale")
        super().__init__(agent, _BLOCK, _BLOCK)
        with agent.seeded_torch():
            agent.network = Network(agent, self.amplitudes, self.cuts)
        # Plain Adam keeps its stride when errors become small, and then wanders away from a good policy.
        agent.optimizer = torch.optim.Adam(agent.network.parameters(), agent.encoder_rate, amsgrad=True, fused=True)
        agent._result_like = agent._result_like.to(agent.network.weights.device)
        self._ahead: dict[int, tuple[Any, np.ndarray]] = {}  # by environment: an observation, and its parts

    def compiled_state(self, agent: Any) -> State:
        none = np.zeros(0, np.float32)
        return self._state(agent, Waves(none[None], none, none, self.cuts, np.zeros(0), np.zeros(0)), none[None])

    def _parts(self, agent: Any, vectors: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return _at_rest(agent.network)(torch.from_numpy(vectors)).cpu().numpy()

    def foresee(self, agent: Any, observations: list[Any]) -> None:
        """Encode a vector's observations in one batch, for the calls of `act` that follow."""
        parts = self._parts(agent, agent.axes.checked(observations))
        self._ahead = dict(enumerate(zip(observations, parts, strict=True)))

    def look(self, agent: Any, obs: Any) -> None:
        foreseen, parts = self._ahead.pop(agent.env_index, (None, None))
        agent._bound().value.parts[:] = parts if foreseen is obs else self._parts(agent, agent.axes.vector(obs)[None])

    def attend(self, agent: Any) -> None:
        waiting = agent._bound().value.waiting
        if waiting.counts[WAITING] >= waiting.counts[DUE]:
            rows, waiting.counts[WAITING], self._ahead = block.rows_waiting(waiting), 0, {}
            with torch.enable_grad(), agent.seeded_torch():
                self._learn(agent, rows)

    def _returns(self, agent: Any, rows: Block) -> np.ndarray:
        """Each row's lambda-return, in the weights' unit. It stops with the block, or where play is not greedy."""
        here, there = self._parts(agent, rows.obs), self._parts(agent, rows.next_obs)
        futures, carried = self._futures(agent, rows, here, there)[0], self._carried(agent, rows, here)
        returns = self._stored_rewards(agent, rows) + agent.gamma * futures
        later: dict[int, int] = {}  # by environment, its next row
        for row, env in reversed(list(enumerate(rows.envs.tolist()))):
            if env in later:
                returns[row] += agent.gamma * carried[later[env]] * (returns[later[env]] - futures[row])
            later[env] = row
        return returns

    def _learn(self, agent: Any, rows: Block) -> None:
        network, optimizer, device = agent.network, agent.optimizer, agent.network.weights.device
        network.restate(*note_rewards(agent, rows))
        optimizer.param_groups[0]["lr"] = agent.encoder_rate * max(1 / (1 + agent.steps / _RATE_DELAY), _LEAST_RATE)
        columns = rows.obs, self.coefficients(rows), self._returns(agent, rows)
        obs, coefficients, returns = (torch.from_numpy(column).to(device) for column in columns)
        network.train()
        for _ in range(_PASSES):
            for batch in torch.from_numpy(agent.rng.permutation(len(obs))).to(device).chunk(_BATCHES):
                errors = (network(obs[batch]) * coefficients[batch]).sum(dim=1) - returns[batch]
                optimizer.zero_grad()
                errors.square().mean().backward()
                torch.nn.utils.clip_grad_norm_(network.parameters(), _MAX_NORM)
                optimizer.step()
        network.eval()

    # Tensors

    def frozen(self, agent: Any, bandwidth: torch.Tensor | None = None) -> FrozenNetwork:
        if bandwidth is not None:
            raise InputError("behind an encoder there is no bandwidth in the observation's units")
        return FrozenNetwork(agent._bound().value, agent.network)

    def measures(self, agent: Any) -> Measures:
        raise InputError("behind an encoder the measures have no atoms; only q's weights are kept")
