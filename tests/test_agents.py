"""What every agent promises: spaces, exploration, module behaviour and bad input."""

import collections
import copy
import multiprocessing.reduction
import pickle
import random

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from helpers import LEARNERS, QUICK, QUICK_DQN, TABULAR, assert_same_state, build, cloned_state, random_transitions
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import sbq_envs
from sbq_torch import (
    DQN,
    SAC,
    SBQ,
    Agent,
    InputError,
    Metric,
    PlanningSBQ,
    QLearning,
    QMeasure,
    RandomAgent,
    Setting,
    Trainer,
    load,
)
from sbq_torch.agents.snapshots import identity, restore, snapshot
from sbq_torch.errors import number
from sbq_torch.schedules import as_schedule, by_visits, exponential, linear, polynomial
from sbq_torch.spaces.actions import Actions
from sbq_torch.spaces.axes import Axes
from sbq_torch.storage.checkpoints import space_from_data, space_to_data

pytestmark = pytest.mark.filterwarnings("ignore:.*no known structure")
THREE, GRID = spaces.Discrete(3), spaces.MultiDiscrete([4, 5])
SPACES = [
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -5], [0, 7]]),
    spaces.MultiBinary([2, 2]),
    spaces.Box(np.float32([-1, -np.inf, 0]), np.float32([1, np.inf, np.inf])),
    spaces.Box(0, 9, (2,), np.int32),
    spaces.Tuple([spaces.Discrete(3), spaces.Box(0.0, 1.0, (1,))]),
    spaces.Dict(b=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]), a=spaces.Discrete(3, start=1)),
]


def make(cls, space=GRID, actions=THREE, **settings):
    return cls(space, actions, **{"seed": 0} | (QUICK_DQN if cls is DQN else {}) | settings)


def learned(cls, space=GRID, count=200, **settings):
    return make(cls, space, **settings).fit(*random_transitions(space, 3, count))


@pytest.mark.parametrize("cls", LEARNERS)
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_every_space_works_and_fit_equals_update(cls, space, tmp_path):
    obs, actions, rewards, next_obs, ended = random_transitions(space, 3, 60)
    shifted = spaces.Discrete(3, start=10)
    stepped, fitted = make(cls, space, shifted), make(cls, space, shifted)
    for row in zip(obs, actions + 10, rewards, next_obs, ended, strict=True):
        stepped.update(*row)
    fitted.fit(obs, torch.tensor(actions + 10), torch.tensor(rewards), next_obs, torch.tensor(ended))
    assert_same_state(stepped, fitted)
    assert fitted.steps == 60 and fitted(obs).shape == (60, 3) and fitted(obs).std() > 0
    assert shifted.contains(fitted.act(obs[0])) and shifted.contains(fitted.predict(obs[0], deterministic=True)[0])
    assert set(fitted.predict(obs, deterministic=True)[0]) <= {10, 11, 12}
    fitted.save(tmp_path / "agent.pt")
    assert torch.equal(load(tmp_path / "agent.pt")(obs), fitted(obs))


leaves = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-9, 9)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
)
boxes = st.builds(spaces.Box, st.sampled_from([-np.inf, -1.0]), st.sampled_from([2.0, np.inf]), st.just((2, 1)))


def nested(parts):
    def group(inner):
        tuples = st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=2))
        return tuples | st.builds(spaces.Dict, st.dictionaries(st.sampled_from("ab"), inner, min_size=1))

    return st.recursive(parts, group, max_leaves=2)


@given(nested(leaves | boxes))
def test_values_and_spaces_survive_flattening(space):
    space.seed(0)
    axes, value = Axes(space), space.sample()
    again = axes.value(axes.vector(value))
    assert space.contains(again) and np.array_equal(spaces.flatten(space, again), spaces.flatten(space, value))
    assert space_from_data(space_to_data(space)) == space


@given(nested(leaves), st.integers(0, 10**6))
def test_action_codes_are_one_to_one(space, draw):
    actions = Actions(space)
    action = actions.action(draw % actions.count)
    assert space.contains(action) and actions.code(action) == draw % actions.count


def shares(agent, explore, draws=3000):
    counts = collections.Counter(agent.act(0, explore=explore) for _ in range(draws))
    return [counts[action] / draws for action in range(agent.actions.count)]


def bandit(rewards, **settings):
    agent = make(QLearning, spaces.Discrete(1), spaces.Discrete(len(rewards)), **settings)
    zeros = np.zeros(len(rewards), dtype=int)
    return agent.fit(zeros, range(len(rewards)), rewards, zeros, zeros + 1)


@pytest.mark.parametrize("others", [1, 80])
def test_ties_break_at_random(others):
    assert shares(bandit([1, 0, 1, 1] + [0] * others), False)[:4] == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.03)


def test_each_kind_of_exploration():
    assert shares(bandit([0, 1, 0], epsilon=0.3), True) == pytest.approx([0.1, 0.8, 0.1], abs=0.03)
    boltzmann = bandit(2 * np.log([1, 2, 5]) + 5000, exploration="boltzmann", temperature=2)
    assert shares(boltzmann, True) == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.03)
    own = bandit([0, 1, 0], exploration=lambda obs, rng: 2 * int(rng.random() < 0.25))
    assert shares(own, True) == pytest.approx([0.75, 0, 0.25], abs=0.03) and shares(own, False) == [0, 1, 0]


def test_schedules_follow_the_agents_steps_and_settings_can_change():
    agent = bandit([0, 1, 0], epsilon=linear(1, 0, 6))
    assert shares(agent, True) == pytest.approx([1 / 6, 2 / 3, 1 / 6], abs=0.03)
    agent.epsilon = 0
    assert shares(agent, True) == [0, 1, 0] and agent.settings["epsilon"](0) == 0
    with pytest.raises(InputError, match="fixed"):
        agent.initial_value = 3


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (linear(1, 0.2, 20), 0.6),
        (exponential(1, 0.2, 5), 0.4),
        (polynomial(1, 2, 10), 0.25),
        (by_visits(0.5, 1, 3), 0.25),
    ],
)
def test_schedule_values_and_text(schedule, expected):
    assert schedule(steps=10, visits=4) == pytest.approx(expected)
    assert as_schedule("alpha", str(schedule), per_pair=True) == schedule


def through_state_dict(agent, assign=False):
    fresh = type(agent)(agent.observation_space, agent.action_space, **agent.settings | {"seed": 9})
    fresh.act(agent.observation_space.sample())  # so that it holds views which must not go stale
    fresh.load_state_dict(cloned_state(agent), assign=assign)
    return fresh


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda agent: pickle.loads(pickle.dumps(agent)),
    "state_dict": through_state_dict,
    "assign": lambda agent: through_state_dict(agent, assign=True),
    "float": lambda agent: copy.deepcopy(agent).float().share_memory().double(),
}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("cls", LEARNERS[:-1])
def test_a_copy_of_a_grown_agent_carries_on_alike_and_apart(cls, how):
    space = spaces.Box(-1.0, 1.0, (2,)) if cls is QMeasure else spaces.MultiDiscrete([2] * 100)
    space = spaces.MultiDiscrete([50] * 3) if cls is PlanningSBQ else space
    agent = learned(cls, space, 1500)
    twin, before, more = COPIES[how](agent), cloned_state(agent), random_transitions(space, 3, 50, seed=1)
    twin.fit(*more)
    assert_same_state(agent, before)
    assert [twin.act(obs) for obs in more[0]] == [side.act(obs) for side in [agent.fit(*more)] for obs in more[0]]
    assert_same_state(agent, twin)


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_of_dqn_carries_on_alike(how):
    agent, more = learned(DQN), random_transitions(GRID, 3, 50, seed=1)
    assert_same_state(COPIES[how](agent).fit(*more), agent.fit(*more))


@pytest.mark.parametrize("cls", LEARNERS)
def test_forward_gives_a_copy_in_the_modules_dtype(cls):
    agent, obs = learned(cls), [[1, 2], [3, 4]]
    before = agent(obs).detach().clone()
    agent(obs).detach().zero_()
    assert torch.equal(agent(torch.tensor(obs)), before)
    for dtype in (torch.float64, torch.float32):
        assert agent.to(dtype).fit(*random_transitions(GRID, 3, 8))(obs).dtype == dtype
    assert agent(np.empty((0, 2))).shape == (0, 3)


@pytest.mark.parametrize("cls", [*LEARNERS, RandomAgent])
def test_no_global_random_state_is_touched_and_stable_baselines_can_evaluate(cls):
    def global_state():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))  # noqa: NPY002

    env, before = sbq_envs.make("dna-promoter"), global_state()
    agent = Trainer(build(cls, env), env, eval_every=50, eval_episodes=2).train(100).agent
    assert global_state() == before
    assert max(evaluate_policy(agent, Monitor(env), 3, return_episode_rewards=True)[1]) <= 20


def test_dqn_learns_exactly_what_stable_baselines_does_from_the_same_transitions():
    env = gymnasium.make("CartPole-v1")
    ours = build(DQN, env, gamma=0.9, buffer_size=1000)
    settings = {name: value for name, value in ours.settings.items() if name in QUICK_DQN and name != "net_arch"}
    policy = {"net_arch": [16], "optimizer_kwargs": {"fused": True}}
    theirs = stable_baselines3.DQN("MlpPolicy", env, 1e-3, gamma=0.9, policy_kwargs=policy, device="cpu", **settings)
    theirs.policy.load_state_dict(ours.networks.state_dict())
    replay, rng = theirs.replay_buffer, copy.deepcopy(ours.rng)
    replay.sample = lambda size, env: replay._get_samples(rng.integers(replay.size(), size=size))
    theirs.set_logger(stable_baselines3.common.logger.Logger(None, []))
    theirs.learn(200)
    ours.fit(
        *(
            column[:200, 0]
            for column in (
                replay.observations,
                replay.actions[..., 0],
                replay.rewards,
                replay.next_observations,
                replay.dones,
            )
        )
    )
    assert theirs._n_updates == 45
    assert_same_state(ours.networks, theirs.policy)


@pytest.mark.parametrize("own", [{}, {"use_sde": True, "ent_coef": 0.1}], ids=["defaults", "state-dependent noise"])
def test_sac_learns_exactly_what_stable_baselines_does_from_the_same_transitions(own):
    env = gymnasium.make("Pendulum-v1")
    ours = build(SAC, env, gamma=0.9, **own)
    settings = {name: value for name, value in QUICK[SAC].items() if name != "net_arch"} | own
    policy = {"net_arch": [16], "optimizer_kwargs": {"fused": True}}
    theirs = stable_baselines3.SAC("MlpPolicy", env, gamma=0.9, policy_kwargs=policy, device="cpu", **settings)
    theirs.policy.load_state_dict(ours.networks.state_dict())
    replay, twin, train = theirs.replay_buffer, copy.deepcopy(ours), theirs.train

    def train_on_our_streams(**sizes):
        with twin.seeded_torch():
            train(**sizes)
        twin.rng.integers(2**62)  # the next seed of the noise

    replay.sample = lambda size, env: replay._get_samples(twin.rng.integers(replay.size(), size=size))
    theirs.train = train_on_our_streams
    theirs.set_logger(stable_baselines3.common.logger.Logger(None, []))
    theirs.learn(100)
    columns = replay.observations, 2 * replay.actions, replay.rewards, replay.next_observations, replay.dones
    ours.fit(*(column[:100, 0] for column in columns))
    assert theirs._n_updates == 20
    assert_same_state(ours.networks, theirs.policy)
    obs = replay.observations[:9, 0]
    np.testing.assert_allclose(
        *(side.predict(obs, deterministic=True)[0] for side in (copy.deepcopy(ours), theirs)), atol=1e-6
    )


GOOD = {"obs": [1, 2], "action": 0, "reward": 1.0, "next_obs": [3, 4], "terminated": False}
BAD = [
    ("reward", np.nan, "reward"),
    ("reward", -np.inf, "reward"),
    ("reward", "1", "reward"),
    ("obs", [4, 0], "axis 0 is 4"),
    ("obs", [0, -1], "axis 1 is -1"),
    ("obs", [0.5, 0], "whole number"),
    ("next_obs", [0, np.nan], "axis 1 is nan"),
    ("next_obs", [1], "shape|lengths"),
    ("obs", ["1", "2"], "numbers"),
    ("action", 3, "action.*outside"),
    ("action", -1, "action.*outside"),
    ("terminated", 0.5, "terminated"),
]


@pytest.mark.parametrize("cls", LEARNERS)
def test_a_bad_transition_is_named_and_changes_nothing(cls):
    agent = learned(cls)
    before = cloned_state(agent)
    for field, value, message in BAD:
        bad = GOOD | {field: value}
        with pytest.raises(InputError, match=message):
            agent.update(**bad)
        with pytest.raises(InputError, match=message):
            agent.fit(*zip(GOOD.values(), bad.values(), strict=True))
        for call in (agent.act, lambda obs: agent([obs])) if field == "obs" else ():
            with pytest.raises(InputError, match=message):
                call(value)
    with pytest.raises(InputError, match="one length"):
        agent.fit([[1, 2]], [0, 1], [1.0], [[1, 2]], [False])
    assert_same_state(agent, before)


@given(st.lists(st.floats() | st.integers(-3, 6), min_size=2, max_size=2))
def test_any_observation_is_used_or_refused(obs):
    agent = make(SBQ)
    if obs[0] in range(4) and obs[1] in range(5):
        agent.update(obs, 1, 1.0, obs, True)
        assert agent.act(obs, explore=False) == 1
    else:
        with pytest.raises(InputError):
            agent.update(obs, 1, 1.0, obs, True)


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (QLearning, {"gamma": 1.5}, "gamma must be at least 0 and at most 1"),
        (QLearning, {"gama": 0.5}, "did you mean 'gamma'"),
        (QLearning, {"alpha": 0}, "alpha must be above 0"),
        (QLearning, {"epsilon": "linear(2, 0, 10)"}, "epsilon must be"),
        (QLearning, {"epsilon": "fast"}, "such as 'linear"),
        (QLearning, {"epsilon": by_visits(1)}, "cannot follow visits"),
        (QLearning, {"seed": -1}, "seed"),
        (QLearning, {"actions": spaces.Box(0.0, 1.0)}, "use QMeasure"),
        (QLearning, {"space": spaces.Text(4)}, "cannot use the space"),
        (QLearning, {"space": spaces.Box(0.0, 1.0, (2,)), "bins": [3]}, "one per Box axis"),
        (SBQ, {"radius": np.nan}, "radius must be a finite number"),
        (SBQ, {"normalize": "no"}, "true or false"),
        (DQN, {"net_arch": 64}, "list the widths"),
        (SAC, {}, "needs a Box"),
        (QMeasure, {"actions": spaces.Box(0.0, np.inf)}, "bounded Box"),
    ],
)
def test_bad_settings_are_named(cls, settings, message):
    with pytest.raises(InputError, match=message):
        make(cls, **settings)


@pytest.mark.parametrize("other", [(QLearning, spaces.MultiDiscrete([5, 4])), (SBQ, GRID), (QMeasure, GRID)])
def test_the_state_of_another_agent_or_space_is_refused(other):
    agent, stranger = learned(SBQ if other[0] is QMeasure else QLearning), learned(*other)
    before = cloned_state(agent)
    with pytest.raises(InputError, match=r"another space|checkpoint holds"):
        restore(agent, snapshot(stranger))
    with pytest.raises(InputError, match="this state"):
        agent.load_state_dict(stranger.state_dict())
    assert_same_state(agent, before)


def test_checkpoints_hold_no_code(tmp_path):
    def behave(obs, rng):
        return 0

    agent = learned(SBQ, metric=Metric("manhattan", [1, np.inf]), epsilon=linear(1, 0, 9), exploration=behave)
    agent.save(path := tmp_path / "agent.pt")
    assert torch.load(path, weights_only=True)["format"] == 2
    with pytest.raises(InputError, match=r"pass it again: load\(path, exploration="):
        load(path)
    assert identity(load(path, exploration=behave)) == identity(agent)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_damaged_foreign_and_newer_files_are_refused(workspace):
    learned(QLearning).save("agent.pt")
    whole = (workspace / "agent.pt").read_bytes()
    values = torch.load("agent.pt")["agent"]["state"]["q"].numpy().tobytes()
    for damaged in (whole[: len(whole) // 2], b"", whole.replace(values, values[::-1])):
        (workspace / "agent.pt").write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load("agent.pt")
    for contents, message in (({"format": 1, "agent": Trap()}, "damaged"), ({"format": 99}, "upgrade")):
        torch.save(contents, "agent.pt")
        with pytest.raises(InputError, match=message):
            load("agent.pt")
    assert not (workspace / "sprung").exists()


def test_a_decorated_update_is_still_checked_and_counted():
    class Decorated(QLearning):
        @torch.no_grad()
        def update(self, obs, action, reward, next_obs, terminated):
            pass

    agent = learned(Decorated)
    with pytest.raises(InputError, match="reward"):
        agent.update(**GOOD | {"reward": np.nan})
    assert agent.steps == 200


def test_sharing_a_state_dict_leaves_the_agent_whole():
    agent, more = learned(SBQ), random_transitions(GRID, 3, 50, seed=1)
    for tensor in agent.state_dict().values():
        tensor.share_memory_()  # as sending it to another process does
    assert_same_state(agent.fit(*more), learned(SBQ).fit(*more))


class Fixed(QLearning):
    def __init__(self, observation_space, action_space, seed=None):
        super().__init__(observation_space, action_space, gamma=0.5, epsilon="linear(1,0,9)", seed=seed)
        self.optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=np.float32(0.5))


def test_a_subclasss_real_settings_and_later_changes_are_saved(tmp_path):
    agent = learned(Fixed)
    agent.epsilon = 0.25
    agent.save(tmp_path / "agent.pt")
    loaded = load(tmp_path / "agent.pt")
    assert (loaded.settings["gamma"], loaded.epsilon(0), identity(loaded)) == (0.5, 0.25, identity(agent))
    assert identity(agent)["settings"]["epsilon"] == "linear(1.0, 0.0, 9.0)"
    agent.optimizer.param_groups[0]["odd"] = Trap()
    with pytest.raises(InputError, match="could not be loaded safely"):
        agent.save(tmp_path / "agent.pt")
    assert load(tmp_path / "agent.pt").steps == 200


def test_the_state_of_another_kernel_is_refused():
    with pytest.raises(InputError, match="other spaces or settings"):
        make(SBQ, beta0=0.5).load_state_dict(learned(SBQ).state_dict())


@pytest.mark.parametrize("cls", TABULAR)
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_the_table_holds_what_the_agent_acts_on(cls, space):
    obs, *rest = random_transitions(space, 3, 60)
    agent = make(cls, space).fit(obs, *rest)
    observations, values, visits, actions = agent.table()
    assert len(observations) == len(agent.seen) and visits.sum() == 60 and torch.equal(values, agent(observations))
    assert {tuple(row) for row in agent(obs).tolist()} <= {tuple(row) for row in values.tolist()}
    clear = ((values == values.max(dim=1, keepdim=True).values).sum(dim=1) == 1).numpy()
    assert np.array_equal(actions[clear], agent.predict(observations, deterministic=True)[0][clear])


@pytest.mark.parametrize("cls", LEARNERS)
def test_columns_and_rewards_may_have_a_last_axis_of_one(cls):
    obs, actions, rewards, next_obs, ended = random_transitions(GRID, 3, 30)
    columns, stepped = (obs, actions[:, None], torch.tensor(rewards)[:, None], next_obs, ended[:, None]), make(cls)
    for row in zip(obs, actions, *columns[2:], strict=True):
        stepped.update(*row)
    assert_same_state(make(cls).fit(*columns), learned(cls, count=30))
    assert_same_state(stepped, learned(cls, count=30))


@pytest.mark.parametrize("cls", [*LEARNERS, RandomAgent])
def test_an_action_may_be_a_tuple_of_different_kinds(cls):
    class Panel(gymnasium.Env):
        observation_space = spaces.Box(10, 30)
        action_space = spaces.Tuple([spaces.Discrete(2, start=4), spaces.MultiBinary(2)])

        def step(self, action):
            assert self.action_space.contains(action)
            return np.float32([20]), 0.0, True, False, {}

        def reset(self, *, seed=None, options=None):
            return np.float32([20]), {}

    env = Panel()
    agent = Trainer(build(cls, env), env, eval_every=30, eval_env=Panel).train(30).agent
    actions = agent.predict(obs := np.full((3, 1), 20.0), deterministic=True)[0]
    assert all(map(env.action_space.contains, actions)) and agent.fit(obs, actions, [0] * 3, obs, [1] * 3).steps == 33


def test_dqn_scales_images_as_stable_baselines_does_and_passes_gradients_to_its_input():
    env = gymnasium.Env()
    env.observation_space, env.action_space = spaces.Box(0, 255, (1, 4, 4), np.uint8), THREE
    ours, images = build(DQN, env), torch.arange(32, dtype=torch.float32).reshape(2, 1, 4, 4).requires_grad_()
    theirs = stable_baselines3.DQN("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": [16]}, device="cpu")
    theirs.policy.load_state_dict(ours.networks.state_dict())
    torch.testing.assert_close(ours(images), theirs.q_net(images))
    torch.testing.assert_close(ours.networks.q_net_target(images.flatten(1)), theirs.q_net_target(images))
    gradients = [torch.autograd.grad(network(images).sum(), images)[0] for network in (ours, theirs.q_net)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("cls", LEARNERS[:-1])
def test_learning_follows_buffers_that_torch_has_moved(cls):
    agent, twin, more = learned(cls), learned(cls), random_transitions(GRID, 3, 50, seed=1)
    for row in zip(*more, strict=True):
        for buffer in agent.buffers():
            buffer.data = buffer.clone() if row[1] else buffer.clone().share_memory_()
        agent.update(*row)
    assert_same_state(agent, twin.fit(*more))


def test_a_table_may_be_shared_replaced_or_assigned():
    agent = learned(QLearning, initial_value=0, needs_evidence=False)
    shared = agent.q.share_memory_()
    agent.update([0, 0], 0, 1e6, [0, 0], True)
    assert shared.max() > 1e5
    agent.q.data = torch.full_like(agent.q, 3.0)
    assert (agent.table().values == 3).all()
    agent.q = torch.full(agent.q.shape, 4.0)
    assert (agent.table().values == 4).all()
    with pytest.raises(InputError, match="q needs shape"):
        agent.q = torch.zeros(2, 2)
    sent = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(agent))
    sent.update([0, 0], 0, 1e6, [0, 0], True)
    assert (agent.table().values == 4).all()


def test_a_scheduled_setting_is_a_number_too():
    agent = bandit([0, 1, 0], epsilon=linear(1, 0.4, 6))
    assert agent.epsilon == agent.epsilon(3) == pytest.approx(0.7)
    agent.epsilon *= 0.5
    assert (agent.epsilon, agent.epsilon(99)) == pytest.approx((0.35, 0.2))
    agent.epsilon = max(0.3, agent.epsilon - 0.1)
    assert agent.epsilon(99) == 0.3 and shares(agent, True) == pytest.approx([0.1, 0.8, 0.1], abs=0.03)


@pytest.mark.parametrize("base", [Agent, SBQ])
@pytest.mark.parametrize("name", ["policy", "output", "temperature", "index", "identity", "graph"])
def test_a_subclass_may_give_its_layers_ordinary_names(base, name, tmp_path):
    class Layered(base):
        def __init__(self, *spaces, latent_space=2, **settings):
            super().__init__(*spaces, **settings)
            setattr(
                self,
                name,
                torch.nn.Parameter(torch.ones(latent_space)) if base is SBQ else torch.nn.Linear(1, latent_space),
            )

        def forward(self, obs):
            return torch.zeros(len(obs), 4)

        def update(self, obs, action, reward, next_obs, terminated, weight=1.0):
            self.weight = weight

    Layered.__qualname__ += base.__name__ + name  # by which `load` finds it
    env = sbq_envs.make("four-room")
    agent = Trainer(build(Layered, env, latent_space=5).float(), env, tmp_path).train(5).agent
    agent.update([0, 0, 0], 0, 0.0, [0, 0, 0], False, 2.0)
    agent.update([0, 0, 0], 0, 0.0, [0, 0, 0], False, weight=3.0)
    assert (agent.weight, agent.steps) == (3, 7) and len(next(load(tmp_path).parameters())) == 5
    assert isinstance(getattr(agent, name), torch.nn.Parameter | torch.nn.Linear)
    with pytest.raises(InputError, match="rename yours"):
        agent.actions = []


class Declared(QLearning):
    gamma = 0.5
    penalty = Setting(2.0, number, 0)


def test_a_setting_is_declared_once(tmp_path):
    agent = learned(Declared, penalty=3)
    agent.penalty *= 2
    agent.save(tmp_path / "agent.pt")
    assert (load(tmp_path / "agent.pt").penalty, agent.gamma, make(Declared).penalty) == (6, 0.5, 2)
    with pytest.raises(InputError, match="penalty must be at least 0"):
        make(Declared, penalty=-1)


@pytest.mark.parametrize("name", sbq_envs.BENCHMARKS)
def test_every_agent_takes_every_benchmark(name):
    env = gymnasium.Wrapper(sbq_envs.make(name))  # wrapped, since compiling every pairing would take minutes
    for cls in (*LEARNERS, RandomAgent):
        assert Trainer(build(cls, env), env).train(40).agent.steps == 40
