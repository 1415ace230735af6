"""Evaluation measures the trained agent on the trained task, and never changes training. Resuming is exact."""

import collections
import random
import threading
import tracemalloc
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from helpers import assert_same_state, build, events, rows, sbq

import sbq_envs
from sbq_torch import DQN, InputError, QLearning, RandomAgent, Trainer, evaluate
from sbq_torch.tasks import journal

# ruff: noqa: NPY002
pytestmark = pytest.mark.filterwarnings("error:the environment")


class Walk(gymnasium.Env):
    """A noisy walk on a ring. Subclasses change where the noise and the position are kept."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(2)
    length = 23

    def noise(self):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock, self.cell = 0, int(7 * self.noise())
        return self.cell, {}

    def step(self, action):
        self.clock, self.cell = self.clock + 1, (self.cell + action + (self.noise() < 0.3)) % 7
        return self.cell, float(self.cell), False, self.clock == self.length, {}


class OnNumPy(Walk):
    def noise(self):
        return np.random.random()


class OnPython(Walk):
    def noise(self):
        return random.random()


class OwnGenerator(Walk):
    def __init__(self):
        self.rng = np.random.default_rng(5)

    def noise(self):
        return self.rng.random()


class Ageing(Walk):
    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def noise(self):
        return super().noise() / (1 + self.episodes // 15)


class Locked(Ageing):
    def __init__(self):
        self.lock = threading.Lock()


SIMULATOR = {}


class Shared(Walk):
    cell = property(lambda _: SIMULATOR["cell"], lambda _, cell: SIMULATOR.update(cell=cell))


class Endless(Walk):
    length = None


class EndlessShared(Shared):
    length = None


class Counted(Walk):
    def __init__(self):
        self.visits, self.weights = collections.Counter(), torch.zeros(2)
        self.action_space = spaces.Discrete(2, seed=0)

    def step(self, action):
        cell, _, *rest = super().step(action ^ self.action_space.sample())
        self.visits[cell] += 1
        self.weights[action] += 1
        return cell, 1 / self.visits[cell] + float(self.weights[0] % 3), *rest


class Dispatching(Walk):
    def __init__(self):
        self.moves = {action: lambda action=action: Walk.step(self, action) for action in range(2)}

    def step(self, action):
        return self.moves[action]()


def peeking():
    """The wrapper's function reads the very environment that it was made for."""
    env = Walk()
    return wrappers.TransformReward(env, lambda _: float(env.clock == 1))


def normalised():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")))


def wrapped_compiled():
    return wrappers.RecordEpisodeStatistics(sbq_envs.make("four-room", max_steps=20))


MAKERS = [
    OnNumPy,
    OnPython,
    OwnGenerator,
    Ageing,
    Locked,
    Shared,
    Counted,
    Dispatching,
    Endless,
    EndlessShared,
    peeking,
    normalised,
    wrapped_compiled,
]


def trainer(make, folder=None, cls=QLearning, global_seed=0, **options):
    np.random.seed(global_seed)
    random.seed(global_seed)
    env = make()
    return Trainer(build(cls, env), env, folder, eval_episodes=2, eval_max_steps=30, **options)


@pytest.mark.parametrize("make", MAKERS)
def test_evaluating_never_changes_training(make):
    plain = trainer(make).train(700)
    watched = trainer(make, eval_every=50).train(700)
    assert_same_state(plain.agent, watched.agent)
    assert watched.evaluate().returns.mean() == watched.history[-1]["mean_return"]


@pytest.mark.parametrize("options", [{}, {"eval_env": EndlessShared}], ids=["a copy", "an eval_env"])
def test_a_shared_simulator_is_put_back_however_long_its_episode(options, monkeypatch):
    monkeypatch.setattr(journal, "MAX_EPISODE", 100)
    assert_same_state(
        trainer(EndlessShared).train(700).agent, trainer(EndlessShared, eval_every=150, **options).train(700).agent
    )


def test_an_environment_that_shares_nothing_is_not_stepped_again():
    taken = []

    class Dear(Endless):
        def step(self, action):
            taken.append(action)
            return super().step(action)

    trainer(Dear, eval_every=500).train(2000)
    assert len(taken) <= 2000 + 5 * 2 * 30 + 300  # training, evaluation, and finding out that it shares nothing


def test_text_that_cannot_be_put_back_is_noticed(tmp_path, monkeypatch):
    class Staged(Ageing):
        def __init__(self):
            self.stage = "easy"

        def reset(self, **options):
            self.stage = "hard" if self.episodes == 2 else self.stage
            return super().reset(**options)

    monkeypatch.setattr(journal, "_MAX_KEPT", 300)
    trainer(Staged, tmp_path).train(1000)
    with pytest.warns(UserWarning, match="will differ from an unbroken one"):
        trainer(Staged, tmp_path)


def test_copies_that_share_a_simulator_are_not_stepped_side_by_side():
    shared, separate = (trainer(make, cls=DQN, eval_every=50).train(100) for make in (Shared, Walk))
    assert shared.history == separate.history


@pytest.mark.parametrize("stop", [460, 471], ids=["at a boundary", "within an episode"])
@pytest.mark.parametrize("make", MAKERS)
def test_resuming_is_exact(make, stop, tmp_path):
    whole = trainer(make, tmp_path / "whole", eval_every=200).train(1000)
    trainer(make, tmp_path / "parts", eval_every=200).train(stop)
    SIMULATOR.clear()
    trainer(make, tmp_path / "parts", global_seed=9, eval_every=200).train(1)
    resumed = trainer(make, tmp_path / "parts", global_seed=8, eval_every=200).train(999 - stop)
    assert_same_state(whole.agent, resumed.agent)
    assert whole.history == resumed.history


class Unseeded(Walk):
    def noise(self):
        return np.random.default_rng().random()


@pytest.mark.parametrize("stop", [46, 50], ids=["at a boundary", "within an episode"])
def test_a_resume_that_cannot_be_exact_says_so(stop, tmp_path):
    trainer(Unseeded, tmp_path, eval_env=Walk).train(stop)
    with pytest.warns(UserWarning, match="will differ from an unbroken one"):
        assert trainer(Unseeded, tmp_path, eval_env=Walk).train(10).steps == stop + 10


def test_an_endless_episode_resumes_exactly_after_its_start_is_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_EPISODE", 300)
    trainer(Endless, tmp_path).train(1234)
    assert_same_state(trainer(Endless, tmp_path).train(766).agent, trainer(Endless).train(2000).agent)


def test_an_endless_episode_takes_bounded_memory_and_checkpoints(tmp_path, monkeypatch):
    class Steered(Endless):
        action_space = spaces.Box(0, 1, (3,))

        def step(self, action):
            return super().step(int(action[0] > 0.5))

    monkeypatch.setattr(journal, "MAX_EPISODE", 300)
    running, sizes = trainer(Steered, tmp_path, RandomAgent, eval_every=10**6).train(10), []
    tracemalloc.start()
    for steps in (900, 4500):
        running.train(steps)
        sizes.append((tracemalloc.get_traced_memory()[0], (tmp_path / "checkpoint.pt").stat().st_size))
    tracemalloc.stop()
    assert sizes[1][0] - sizes[0][0] < 150_000 and sizes[1][1] - sizes[0][1] < 5000


class Offset(gymnasium.Env):
    """The reading is far from 0, so an agent trained on normalised ones is lost without their statistics."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        reward = 5.0 * (action == (getattr(self, "reading", 0) > 1000))
        self.reading = self.np_random.choice([990.0, 1010.0])
        return np.float32([self.reading]), reward, False, False, {}


def offset():
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.TimeLimit(Offset(), 10)))
    return wrappers.ClipReward(env, -10, 10)


@pytest.mark.parametrize("eval_env", [None, offset, offset()], ids=["itself", "a function", "another"])
def test_observations_use_the_training_statistics_and_returns_the_tasks_units(eval_env, workspace, capsys):
    env = offset()
    trained = Trainer(build(QLearning, env, gamma=0, bins=[[0]], epsilon=0.2), env, "run", eval_env=eval_env).train(500)
    count = env.get_wrapper_attr("obs_rms").count
    assert trained.history[-1]["mean_return"] == evaluate(trained.agent, env).returns.mean() == 50
    assert env.get_wrapper_attr("obs_rms").count == count and env.get_wrapper_attr("update_running_mean")
    assert 25 < events("run").Scalars("rollout/ep_rew_mean")[-1].value < 50
    assert sbq("eval run --env test_evaluation:offset") == 0 and "mean return 50 " in capsys.readouterr().out


def test_an_eval_env_without_the_normalisation_is_refused():
    env = offset()
    with pytest.raises(InputError, match="NormalizeObservation"):
        Trainer(build(QLearning, env), env, eval_env=Offset(), eval_every=1).train(1)


def test_a_wrappers_function_sees_the_episode_being_evaluated():
    assert trainer(peeking, eval_every=10).train(10).history[-1]["mean_return"] == 1


def test_changes_to_the_environment_reach_evaluation_even_if_a_copy_would_rebuild_it():
    class Rebuilt(Walk, gymnasium.utils.EzPickle):
        def __init__(self):
            gymnasium.utils.EzPickle.__init__(self)

    running = trainer(Rebuilt, eval_every=23).train(23)
    running.env.length = 4
    with warnings.catch_warnings(action="ignore"):  # that the steps before the change no longer repeat
        assert [row["mean_length"] for row in running.train(23).history] == [23, 23, 4]


def test_a_layout_drawn_when_made_is_kept_for_resuming_and_for_eval(workspace, capsys):
    def lake():
        return gymnasium.make("FrozenLake-v1", map_name=None)

    first = trainer(lake, "run").train(300)
    with pytest.warns(UserWarning, match="desc"):
        resumed = trainer(lake, "run")
    assert (resumed.env.unwrapped.desc == first.env.unwrapped.desc).all()
    assert_same_state(resumed.train(300).agent, Trainer(build(QLearning, first.env), first.env).train(600).agent)
    assert sbq("eval run") == 0
    assert f"mean length {float(rows('run/eval.csv')[-1]['mean_length']):.6g}," in capsys.readouterr().out


def test_a_number_that_differs_is_put_back_only_if_the_task_depends_on_it(tmp_path):
    def make(handle, length):
        env = Walk()
        env.handle, env.length = handle, length
        return lambda: env

    trainer(make(1, 9), tmp_path).train(50)
    with pytest.warns(UserWarning, match="handle"):
        assert trainer(make(2, 9), tmp_path).env.handle == 2
    with pytest.warns(UserWarning, match="length is 5 here and 9 there"):
        assert trainer(make(1, 5), tmp_path).env.length == 9


def test_a_time_limit_is_the_cap_and_part_of_the_run(tmp_path):
    def limited(inner, steps):
        env = wrappers.TimeLimit(inner, steps)
        return Trainer(build(QLearning, env), env, tmp_path / type(inner).__name__, eval_episodes=1)

    for make in (Endless, lambda: sbq_envs.make("four-room", max_steps=5000)):
        assert limited(make(), 1440).train(1).protocol.max_steps == 1440
        with pytest.raises(InputError, match="max_steps is 1440 there and 1200 here"):
            limited(make(), 1200)


@pytest.mark.parametrize("as_function", [False, True])
def test_an_eval_envs_own_cap_counts(as_function):
    env, longer = wrappers.TimeLimit(Endless(), 10), wrappers.TimeLimit(Endless(), 1100)
    options = {"eval_env": (lambda: longer) if as_function else longer, "eval_every": 1, "eval_episodes": 1}
    assert Trainer(build(QLearning, env), env, **options).train(0).history[0]["mean_length"] == 1100
