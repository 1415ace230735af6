"""Vector environments: only real transitions, each with its environment and its episode's end."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import LEARNERS, assert_same_state, build, rows, sbq
from test_evaluation import Ageing, Offset, OnNumPy
from test_masks import ByMethod, masked_table

from sbq_torch import Agent, InputError, QLearning, QMeasure, Trainer

pytestmark = pytest.mark.filterwarnings("error:the (first )?environment", "ignore:.*fork")
unshared = functools.partial(AsyncVectorEnv, shared_memory=False)
KINDS = [(kind, mode) for kind in (SyncVectorEnv, AsyncVectorEnv) for mode in AutoresetMode]
KINDS += [(unshared, AutoresetMode.NEXT_STEP)]
EVERY_KIND = pytest.mark.parametrize(("kind", "mode"), KINDS)


@pytest.fixture
def vector():
    with contextlib.ExitStack() as stack:
        yield lambda kind, makers, mode=AutoresetMode.NEXT_STEP: stack.enter_context(
            contextlib.closing(kind(makers, autoreset_mode=mode))
        )


class Counting(gymnasium.Env):
    """Shows its own number and its clock, and pays 1 a step. Odd ones terminate, and even ones are cut short."""

    observation_space, action_space = spaces.MultiDiscrete([3, 9]), spaces.Discrete(2)

    def __init__(self, number):
        self.number = number

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return np.array([self.number, 0]), {}

    def step(self, action):
        self.clock += 1
        ends = self.clock == 2 + self.number
        return np.array([self.number, self.clock]), 1.0, ends and self.number == 1, ends and self.number != 1, {}


class Recording(Agent):
    def __init__(self, *spaces, **settings):
        super().__init__(*spaces, **settings)
        self.calls = [[], [], []]

    def act(self, obs, explore=True):
        assert obs[0] == self.env_index
        return 0

    def update(self, obs, action, reward, next_obs, terminated):
        assert obs[0] == next_obs[0] == self.env_index and reward == 1
        self.calls[self.env_index].append((obs[1], next_obs[1], terminated))

    def end_episode(self, terminated):
        self.calls[self.env_index].append(("end", terminated))


@EVERY_KIND
def test_each_environment_gives_its_real_transitions_and_ends_in_order(kind, mode, vector):
    envs = vector(kind, [functools.partial(Counting, number) for number in range(3)], mode)
    envs.reset()
    for _ in range(2):  # which leaves the first at the end of an episode
        envs.step(np.zeros(3, int))
    trainer = Trainer(build(Recording, envs), envs).train(1).train(46).train(3)
    assert (
        trainer.steps
        == trainer.agent.steps
        == sum(len(call) == 3 for calls in trainer.agent.calls for call in calls)
        == 50
    )
    for number, calls in enumerate(trainer.agent.calls):
        episode = [(clock, clock + 1, (number, clock) == (1, 2)) for clock in range(2 + number)] + [
            ("end", number == 1)
        ]
        assert len(calls) > 12 and calls == (episode * 20)[: len(calls)]


def normalised_pole():
    return gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")))


def assert_resumes_unwatched(make, cls, folder):
    def trainer(*folder):
        envs = make()
        return Trainer(build(cls, envs), envs, *folder, eval_every=100 if folder else None, eval_episodes=2)

    whole = trainer(folder / "whole").train(400)
    for steps in (70, 68, 3):
        trainer(folder / "parts").train(steps)
    resumed = trainer(folder / "parts").train(259)
    assert_same_state(whole.agent, resumed.agent)
    assert_same_state(whole.agent, trainer().train(400).agent)
    assert whole.history == resumed.history


AWKWARD = {
    "ageing": Ageing,
    "global": OnNumPy,
    "normalised": normalised_pole,
    "masked": lambda: ByMethod(masked_table()),
}


@pytest.mark.parametrize(
    ("kind", "mode", "name"),
    [(SyncVectorEnv, mode, name) for mode in AutoresetMode for name in AWKWARD]
    # Other processes are slow to start, so each of their kinds meets one environment.
    + [(*kind, name) for kind, name in zip(KINDS[3:], AWKWARD, strict=True)],
)
def test_resuming_is_exact_and_evaluating_changes_nothing(kind, mode, name, vector, tmp_path):
    make = AWKWARD[name]
    assert_resumes_unwatched(
        lambda: vector(kind, [make] * 3, mode), QMeasure if make is normalised_pole else QLearning, tmp_path
    )


@pytest.mark.parametrize("vectorization_mode", ["sync", "async", "vector_entry_point"])
def test_so_it_is_inside_the_vectors_own_wrappers(vectorization_mode, tmp_path):
    with contextlib.ExitStack() as stack:

        def make():
            envs = gymnasium.make_vec("CartPole-v1", 3, vectorization_mode)
            stack.callback(envs.close)
            return gymnasium.wrappers.vector.NormalizeReward(gymnasium.wrappers.vector.NormalizeObservation(envs))

        assert_resumes_unwatched(make, QLearning, tmp_path)
    assert all(row["mean_return"] == row["mean_length"] for row in rows(tmp_path / "whole/eval.csv"))


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("inside", [True, False], ids=["each normalised", "the vector normalised"])
def test_evaluation_uses_the_training_statistics(kind, inside, vector):
    def make():
        env = gymnasium.wrappers.TimeLimit(Offset(), 10)
        return gymnasium.wrappers.NormalizeObservation(env) if inside else env

    envs = vector(kind, [make] * 2)
    envs = envs if inside else gymnasium.wrappers.vector.NormalizeObservation(envs)
    agent = build(QLearning, envs, gamma=0, bins=[[0]])
    assert Trainer(agent, envs, eval_every=500).train(500).history[-1]["mean_return"] == 50


@pytest.mark.parametrize("cls", LEARNERS)
def test_a_vector_of_one_is_a_single_environment(cls, vector):
    envs, env = vector(SyncVectorEnv, [masked_table]), masked_table()
    several, single = (Trainer(build(cls, side), side, eval_every=100).train(300) for side in (envs, env))
    assert_same_state(several.agent, single.agent)
    assert several.history == single.history


def test_the_number_of_environments_is_part_of_the_run(vector, tmp_path):
    Trainer(build(QLearning, Ageing()), vector(SyncVectorEnv, [Ageing] * 2), tmp_path).train(5)
    with pytest.raises(InputError, match="envs is 2 there and 3 here"):
        Trainer(build(QLearning, Ageing()), vector(SyncVectorEnv, [Ageing] * 3), tmp_path)


def test_the_command_line_steps_several_and_resumes(workspace, capsys):
    command = "train --env CartPole-v1 four-room --agent q-learning --envs 3 --eval-every 200 --eval-episodes 2"
    assert sbq(f"{command} --steps 500 --out whole") == 0
    assert sbq(f"{command} --steps 250 --out parts") == sbq(f"{command} --steps 500 --out parts") == 0
    for env in ("CartPole-v1", "four-room"):
        run = f"{env}/q-learning/seed-0"
        assert rows(f"whole/{run}/eval.csv") == rows(f"parts/{run}/eval.csv")
        capsys.readouterr()
        assert sbq(f"eval parts/{run}") == 0
        assert f"mean return {float(rows(f'parts/{run}/eval.csv')[-1]['mean_return']):.6g} " in capsys.readouterr().out


def test_an_episode_that_will_not_go_on_is_ended():
    agent = Trainer(build(Recording, Counting(0)), Counting(0)).train(1).agent
    Trainer(agent, Counting(0)).train(1)
    assert agent.calls[0] == [(0, 1, False), ("end", False), (0, 1, False)]
    agent.calls[0].clear()
    agent.fit([[0, 0], [0, 1], [0, 5]], [0] * 3, [1] * 3, [[0, 1], [0, 2], [0, 6]], [False, False, True])
    assert agent.calls[0] == [(0, 1, False), (1, 2, False), ("end", False), (5, 6, True), ("end", True)]
