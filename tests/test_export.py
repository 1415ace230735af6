"""The copy of each agent in plain torch: `torch.export`, tracing, and other devices."""

import copy
import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import QUICK, build, random_transitions

import sbq_envs
from sbq_torch import (
    DQN,
    SAC,
    SBQ,
    AdaptiveSBQ,
    Agent,
    InputError,
    PlanningSBQ,
    PrioritizedSweeping,
    QLearning,
    QMeasure,
    RandomAgent,
    TabularAgent,
    Trainer,
)
from sbq_torch.agents.tabular import frozen
from sbq_torch.jit import inline

THREE, GRID, VAST = spaces.Discrete(3, start=-1), spaces.MultiDiscrete([4, 5], start=[1, -2]), spaces.MultiBinary(40)
MIXED = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1.0, 1.0, (1,))])
ROWS = ({0: torch.export.Dim("rows")},)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def box(axes, bound=1.0):
    return spaces.Box(-bound, bound, (axes,))


CASES = {
    "a whole table": (QLearning, GRID, THREE, {}),
    "a vast table": (QLearning, VAST, GRID, {}),
    "bins": (QLearning, box(4, np.inf), THREE, {}),
    "sbq": (SBQ, MIXED, THREE, {}),
    "sbq beyond its table": (SBQ, VAST, THREE, {"radius": 14, "initial_value": 0.5}),
    "adaptive": (AdaptiveSBQ, VAST, THREE, {}),
    "sweeping": (PrioritizedSweeping, VAST, THREE, {}),
    "planning": (PlanningSBQ, GRID, THREE, {}),
    "atoms": (QMeasure, box(2), THREE, {"store": "exact", "action_bandwidth": 0.7}),
    "a lattice": (QMeasure, spaces.Tuple([spaces.Discrete(3), box(3)]), THREE, {"store": "lattice"}),
    "a Box on a lattice": (QMeasure, box(1), box(1), {"store": "lattice"}),
    "features": (QMeasure, box(3), THREE, {"features": 64, "bandwidth": 1.0}),
    "a Box in features": (QMeasure, box(3), MIXED, {"features": 64}),
    "an encoder": (QMeasure, box(3), box(2), {"encoder": lambda: torch.nn.Linear(3, 4)}),
    "dqn": (DQN, GRID, THREE, {"learning_rate": 0.03}),
    "sac": (SAC, MIXED, box(2, 3.0), {}),
}
EVERY_CASE = pytest.mark.parametrize("case", CASES)


def learned(cls, space, actions, settings, rows=300):
    """An agent, and observations of which it has seen half."""
    obs, _, rewards, next_obs, ended = random_transitions(space, 1, rows + 50)
    actions.seed(0)
    agent = cls(space, actions, seed=0, **QUICK.get(cls, {}) | settings)
    taken = [actions.sample() for _ in range(rows)]
    sides = agent.axes.checked(obs[50:])[:, -1], agent.actions.vectors(agent.actions.codes(taken))[:, 0]
    signal = np.prod([np.sign(side - side.mean()) for side in sides], axis=0)  # so that the best action varies
    agent.fit(obs[50:], taken, signal + 0.1 * rewards[50:], next_obs[50:], ended[50:])
    return agent, torch.tensor(agent.axes.batch(agent.axes.checked(obs[:100])))


def assert_greedy(agent, obs, chosen, mask=None):
    chosen = chosen.cpu().numpy()
    if agent.actions.continuous:
        theirs = agent.actions.codes([agent.act(agent.axes.value(row), False) for row in agent.axes.checked(obs)])
        np.testing.assert_allclose(agent.actions.codes(chosen), theirs, atol=2e-3)
        return
    values = agent.greedy_values(obs).detach().cpu()
    values = values if mask is None else values.masked_fill(~mask, -torch.inf)
    taken = values[torch.arange(len(obs)), agent.actions.codes(chosen)]
    torch.testing.assert_close(taken, values.amax(dim=1), rtol=0, atol=1e-5)
    assert len(set(agent.actions.codes(chosen))) > 1


@EVERY_CASE
def test_the_exported_policy_is_the_agents_own_on_other_rows(case):
    agent, obs = learned(*CASES[case])
    policy, file = agent.greedy_policy(), io.BytesIO()
    torch.export.save(torch.export.export(policy, (obs[:3],), dynamic_shapes=ROWS), file)
    assert_greedy(agent, obs, torch.export.load(file).module()(obs))
    if not agent.actions.continuous:
        mask = torch.arange(agent.actions.count) != torch.arange(len(obs))[:, None] % 3
        assert_greedy(agent, obs, policy(obs, mask), mask)
    assert_greedy(agent, obs, policy.float()(obs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "case", ["a whole table", "sbq beyond its table", "a lattice", "features", "an encoder", "dqn"]
)
def test_the_agent_itself_is_recorded_as_a_function_of_its_input(case):
    agent, obs = learned(*CASES[case])
    for recorded in (
        torch.export.export(agent, (obs[:50],)).module(),
        torch.jit.trace(agent, obs[:50], check_trace=False),
    ):
        torch.testing.assert_close(recorded(obs[50:]), agent(obs[50:]), rtol=1e-5, atol=1e-4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("case", ["features", "sac"])
def test_a_trace_is_a_function_of_the_actions_too(case):
    agent, obs = learned(*CASES[case])
    first, second = (torch.tensor(np.array([agent.action_space.sample() for _ in obs])) for _ in range(2))
    traced = torch.jit.trace(agent, (obs, first), check_trace=False)
    torch.testing.assert_close(traced(obs, second), agent(obs, second), rtol=1e-5, atol=1e-4)
    assert not torch.allclose(agent(obs, first), agent(obs, second))


def test_rules_that_have_not_yet_been_compiled_are_exported():
    @inline
    def values(agent, obs, out):
        for action in range(len(out)):
            out[action] = min(obs[0], action)

    class Own(TabularAgent):
        rules = TabularAgent.rules._replace(q_values=values)

    obs = torch.tensor([[1, 0], [3, 2]])
    assert torch.export.export(Own(GRID, THREE), (obs,)).module()(obs).tolist() == [[0, 1, 1], [0, 1, 2]]


def test_sbqs_tiles_and_merged_states_reach_unseen_states(monkeypatch):
    monkeypatch.setattr(frozen, "MAX_LISTED_PAIRS", 0)
    env = sbq_envs.make("lost-sales")
    agent = Trainer(build(SBQ, env), env).train(600).agent
    merged = learned(AdaptiveSBQ, VAST, THREE, {})[0]
    merged.idle[20:] = True
    assert len(agent.tile_values)
    for one in (agent, merged):
        obs = torch.tensor(np.array(random_transitions(one.observation_space, 1, 400)[0]))
        for greedy in (False, True):
            expected = one.greedy_values(obs) if greedy else one(obs)
            torch.testing.assert_close(one._freeze().values(obs, greedy), expected, rtol=0, atol=1e-9)


def test_a_policy_is_a_copy_and_checks_its_input():
    for case in ("a whole table", "dqn", "an encoder"):
        agent, obs = learned(*CASES[case])
        policy = agent.greedy_policy()
        before = policy(obs)
        agent.load_state_dict(learned(*CASES[case], rows=700)[0].state_dict())
        assert torch.equal(policy(obs), before) and not torch.equal(agent.greedy_policy()(obs), before)
        assert all(weight.requires_grad for weight in agent.parameters())
    with pytest.raises(RuntimeError, match="outside its space"):
        torch.export.export(policy, (obs,)).module()(obs * torch.nan)
    with pytest.raises(InputError, match="a row for each"):
        policy(obs[0])


def test_a_subclass_with_a_forward_in_torch_is_exported():
    class Linear(Agent):
        def __init__(self, *spaces):
            super().__init__(*spaces, seed=0)
            with self.seeded_torch():
                self.layer = torch.nn.Linear(3, 3)

        def forward(self, obs):
            return self.layer(obs)

    agent, obs = Linear(box(3, 9.0), THREE), 9 * torch.rand(50, 3, generator=torch.Generator().manual_seed(0)) - 4
    assert_greedy(agent, obs, torch.export.export(agent.greedy_policy(), (obs.double(),)).module()(obs.double()))


def test_a_random_policy_stays_random():
    policy = RandomAgent(GRID, THREE).greedy_policy()
    obs = torch.tensor([[1, 0]] * 200)
    assert torch.export.export(policy, (obs,)).module()(obs).unique().tolist() == [-1, 0, 1]


def test_what_torch_cannot_record_is_refused():
    class Moody(QLearning):
        def act(self, obs, explore=True):
            return 0

    with pytest.raises(InputError, match="Python code of its own"):
        Moody(GRID, THREE).greedy_policy()
    with pytest.raises(InputError, match="all must be listed"):
        torch.export.export(PlanningSBQ(VAST, THREE), (torch.zeros(2, 40),))


@EVERY_CASE
def test_forward_never_leaves_its_device(case):
    """Tensors on the meta device have no contents, so any trip to the CPU would fail."""
    agent, obs = learned(*CASES[case])
    values = copy.deepcopy(agent).to("meta")(obs.to("meta"))
    assert values.is_meta and values.shape == agent(obs).shape


def test_the_devices_copy_follows_learning_and_breaks_ties_at_random(monkeypatch):
    agent = QLearning(GRID, THREE, initial_value=0.0, needs_evidence=False, seed=0)
    monkeypatch.setattr(agent, "_reads_on_device", lambda batch: True)
    obs = torch.tensor([[1, 0]] * 300)
    assert set(agent.predict(obs, deterministic=True, action_masks=[[1, 0, 1]] * 300)[0]) == {-1, 1}
    agent.update([1, 0], 0, 2.0, [1, 0], True)
    assert agent(obs)[0].tolist() == [0, 2, 0]
    agent.q[0, 2] = 5
    assert set(agent.predict(obs, deterministic=True)[0]) == {1}


@needs_cuda
@EVERY_CASE
def test_a_gpu_agrees_with_the_cpu(case):
    agent, obs = learned(*CASES[case])
    moved = copy.deepcopy(agent).to("cuda")
    torch.testing.assert_close(moved(obs.cuda()).cpu(), agent(obs), rtol=0, atol=1e-3)
    assert_greedy(agent, obs, moved.greedy_policy()(obs.cuda()))
    assert_greedy(agent, obs, torch.tensor(moved.predict(obs.cuda(), deterministic=True)[0]))
