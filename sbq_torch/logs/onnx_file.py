"""An agent's greedy policy as an ONNX model, which runs without this library."""

import json
import logging
import warnings
from typing import Any

import numpy as np
import torch

from sbq_torch.agents.base import Agent
from sbq_torch.agents.frozen import Constants, GreedyPolicy
from sbq_torch.errors import InputError

from .columns import Names

_MAX_BYTES = 2**31 - 2**24  # of the format
_CHECK = "check_that_each_observation_is_inside_its_space"


class _Handed(Constants):
    """A policy in the user's own units. With `nearest`, a whole number past the log's range counts as its end."""

    def __init__(self, agent: Agent, names: Names, nearest: bool) -> None:
        like = agent.axes.batch(np.zeros((0, agent.axes.size)))
        clamped = np.array([nearest and not column.labels for column in names.obs]) & agent.axes.discrete
        bounds = np.where(clamped, [agent.axes.low, agent.axes.high], [[-(2.0**62)], [2.0**62]])
        numbers = [
            column.labels if column.labels and not isinstance(column.labels[0], str) else [] for column in names.actions
        ]
        listed = np.zeros((len(numbers), max(map(len, numbers))))
        for row, values in zip(listed, numbers, strict=True):
            row[: len(values)] = values
        super().__init__(
            bounds=bounds.astype(like.dtype) if clamped.any() else bounds[:0],
            listed=listed,
            coded=[bool(values) for values in numbers],
        )
        self.policy: GreedyPolicy = agent.greedy_policy().cpu()

    def forward(self, obs: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if len(self.bounds):
            obs = obs.reshape(obs.shape[0], -1).clamp(self.bounds[0], self.bounds[1]).reshape(obs.shape)
        actions = self.policy(obs, mask)
        if not self.listed.shape[1]:
            return actions
        flat = actions.reshape(actions.shape[0], -1)
        numbers = self.listed.T.gather(0, torch.where(self.coded, flat.long(), 0))
        return torch.where(self.coded, numbers, flat.double()).reshape(actions.shape)


def _searchsorted(ordered: torch.Tensor, sought: torch.Tensor, *, right: bool = False, **_: Any) -> torch.Tensor:
    """ONNX has no such operation, so this is a binary search in those that it has."""
    size, found = ordered.shape[-1], torch.zeros_like(sought, dtype=torch.long)
    for bit in reversed(range(size.bit_length())):
        trial = found + 2**bit
        place = (trial - 1).clamp(max=size - 1)
        passed = ordered[place] if ordered.ndim == 1 else ordered.gather(-1, place)
        found = torch.where((trial <= size) & (passed <= sought if right else passed < sought), trial, found)
    return found


def onnx_bytes(agent: Agent, names: Names, masked: bool, from_log: bool) -> bytes:
    module = _Handed(agent, names, from_log).eval()
    if (size := sum(tensor.nbytes for tensor in module.state_dict().values())) > _MAX_BYTES:
        raise InputError(f"this policy takes {size / 2**30:.1f} GiB, and an ONNX file holds 2 GiB")
    obs = torch.from_numpy(agent.axes.batch(np.tile(np.clip(0.0, agent.axes.low, agent.axes.high), (3, 1))))
    inputs = {"obs": obs} | ({"mask": torch.ones(3, agent.actions.count, dtype=torch.bool)} if masked else {})
    shapes = tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)  # it lists the operations of libraries that are not installed
        with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.no_grad():
            program = torch.export.export(module, tuple(inputs.values()), dynamic_shapes=shapes)
            program = program.run_decompositions({torch.ops.aten.searchsorted.Tensor: _searchsorted})
            converted = torch.onnx.export(program, input_names=list(inputs), output_names=["action"], verbose=False)
    finally:
        logger.setLevel(level)
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of this machine's files
    converted.model.metadata_props["columns"] = json.dumps(names.to_data())
    return converted.model_proto.SerializeToString()
