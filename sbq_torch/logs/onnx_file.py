"""An agent's greedy policy as an ONNX model, which runs without this library."""

import json
import logging
import warnings
from typing import Any

import numpy as np
import torch

from sbq_torch.agents.base import Agent
from sbq_torch.agents.frozen import Constants
from sbq_torch.errors import InputError
from sbq_torch.spaces.tensors import is_inside

from .columns import Names

_MAX_BYTES = 2**31 - 2**24  # of the format
_CHECK = "check_that_each_observation_is_inside_its_space"


class _Handed(Constants):
    """A policy in the user's own units. With `nearest`, a whole number past the log's range counts as its end."""

    def __init__(self, agent: Agent, names: Names, nearest: bool) -> None:
        axes, numbers = agent.axes, [column.numbers for column in names.actions]
        clamped = np.array([nearest and not column.labels for column in names.obs]) & axes.discrete
        listed = np.zeros((len(numbers), max(map(len, numbers))))
        for row, values in zip(listed, numbers, strict=True):
            row[: len(values)] = values
        bounds = np.where(clamped, [axes.low, axes.high], [[-np.inf], [np.inf]])
        super().__init__(bounds=bounds, listed=listed, coded=list(map(bool, numbers)), nothing=[0])
        self.policy, self._clamps = agent.greedy_policy().cpu(), clamped.any()

    def forward(self, obs: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        vectors = obs.unsqueeze(-1).flatten(1).double()
        vectors = vectors.clamp(self.bounds[0], self.bounds[1]) if self._clamps else vectors
        # ONNX has no assertions, but a runtime refuses an index out of bounds.
        nothing = self.nothing.index_select(0, (~is_inside(self.policy.limits, vectors)).long()[None])
        actions = self.policy((vectors + nothing).to(obs.dtype), mask)
        if not self.listed.shape[1]:
            return actions
        flat = actions.unsqueeze(-1).flatten(1)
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


def _sum(terms: torch.Tensor, dims: list[int], keepdim: bool = False, **_: Any) -> Any:
    """ONNX Runtime adds integers up as floats, which would round a hash. Its running sums are exact."""
    if terms.dtype != torch.long or len(dims) != 1 or keepdim:
        return NotImplemented
    return terms.cumsum(dims[0]).select(dims[0], -1)


def _where(condition: torch.Tensor, chosen: torch.Tensor, other: torch.Tensor) -> Any:
    """ONNX Runtime cannot choose between truth values."""
    return (condition & chosen) | (~condition & other) if chosen.dtype == torch.bool else NotImplemented


_aten = torch.ops.aten
_REWRITTEN: dict[Any, Any] = {
    _aten.searchsorted.Tensor: _searchsorted,
    _aten.sum.dim_IntList: _sum,
    _aten.where.self: _where,
}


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
        with (
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            np.errstate(over="ignore"),
            torch.no_grad(),
        ):
            program = torch.export.export(module, tuple(inputs.values()), dynamic_shapes=shapes)
            program = program.run_decompositions(_REWRITTEN)
            converted = torch.onnx.export(program, input_names=list(inputs), output_names=["action"], verbose=False)
    finally:
        logger.setLevel(level)
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of this machine's files
        if node.op_type == "Gather" and node.inputs[0] and node.inputs[0].name == "nothing":
            node.name = _CHECK
    converted.model.metadata_props["columns"] = json.dumps(names.to_data())
    return converted.model_proto.SerializeToString()
