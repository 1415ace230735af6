import errno
import os
import signal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import LEARNERS, assert_same_state, build, cloned_state, events, files_under

import sbq_envs
from sbq_envs.dna_promoter import DnaPromoter
from sbq_torch import (
    DQN,
    SAC,
    SBQ,
    AdaptiveSBQ,
    Agent,
    CompiledEnv,
    Dynamics,
    InputError,
    QLearning,
    QMeasure,
    Trainer,
    evaluate,
    load,
)
from sbq_torch.jit import inline
from sbq_torch.training.protocol import Protocol


class Corridor(gymnasium.Env):
    """Reuses one array for its observations. Even episodes terminate, and odd ones are truncated."""

    observation_space, action_space = spaces.MultiDiscrete([3]), spaces.Discrete(2)

    def __init__(self):
        self.obs, self.episodes, self.reward = np.zeros(1, dtype=int), 0, 1.0

    def reset(self, seed=None, options=None):
        self.obs[0], self.episodes = 0, self.episodes + 1
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        ends = self.obs[0] == 2
        return self.obs, self.reward, ends and self.episodes % 2 == 0, ends, {}


class Recording(Agent):
    def __init__(self, *spaces, **settings):
        super().__init__(*spaces, **settings)
        self.calls = []

    def act(self, obs, explore=True):
        self.calls.append(("act", int(obs[0]), explore))
        return 1

    def update(self, obs, action, reward, next_obs, terminated):
        self.calls.append(("update", int(obs[0]), action, reward, int(next_obs[0]), terminated))


def test_the_order_of_calls_and_what_counts_as_terminated(workspace):
    agent = build(Recording, Corridor())
    trainer = Trainer(agent, Corridor()).train(3).train(1)
    episode = [("act", 0, True), ("update", 0, 1, 1.0, 1, False), ("act", 1, True)]
    assert agent.calls == [*episode, ("update", 1, 1, 1.0, 2, False), *episode, ("update", 1, 1, 1.0, 2, True)]
    assert (agent.steps, trainer.episodes, trainer.history, list(workspace.iterdir())) == (4, 2, [], [])


@pytest.mark.parametrize(
    ("cls", "name"), [*((cls, "four-room") for cls in LEARNERS[:-1]), (SBQ, "dna-promoter"), (QMeasure, "inventory")]
)
def test_compiled_and_interpreted_loops_agree_bit_for_bit(cls, name):
    env, settings = sbq_envs.make(name), {"features": 64} if name == "inventory" else {}
    trainers = [
        Trainer(build(cls, env, **settings), side, seed=3, eval_every=1000, eval_episodes=3, eval_exact=False).train(
            3000
        )
        for side in (env, gymnasium.Wrapper(sbq_envs.make(name)))
    ]
    assert [trainer.compiled for trainer in trainers] == [True, False]
    assert_same_state(*(trainer.agent for trainer in trainers))
    assert len({tuple(row["mean_return"] for row in trainer.history) for trainer in trainers}) == 1


@pytest.mark.parametrize("cls", LEARNERS)
def test_evaluating_logging_and_slicing_never_change_training(cls, tmp_path):
    env, steps = sbq_envs.make("four-room", max_steps=20), 300 if cls is DQN else 3000
    quiet = Trainer(build(cls, env), env, seed=1).train(steps)
    busy = Trainer(build(cls, env), env, tmp_path, seed=1, eval_every=steps // 6, eval_episodes=3)
    for part in (1, 101, steps - 102):
        evaluate(busy.train(part).agent, env, 2)  # on the training environment, even
    assert_same_state(quiet.agent, busy.agent)
    assert [row["step"] for row in busy.history] == list(range(0, steps + 1, steps // 6))
    other = Trainer(build(cls, env), env, seed=2).train(steps)
    assert not torch.equal(
        other.agent([[0, 1, 1], [8, 8, 0], [3, 3, 3]]), quiet.agent([[0, 1, 1], [8, 8, 0], [3, 3, 3]])
    )


def test_batched_evaluation_gives_the_same_episodes():
    env = sbq_envs.make("four-room", max_steps=20)
    agent = Trainer(build(DQN, env), env).train(100).agent
    copies = [sbq_envs.make("four-room", max_steps=20) for _ in range(3)]
    np.testing.assert_array_equal(evaluate(agent, copies, 7, seed=4), evaluate(agent, env, 7, seed=4))


def test_evaluation_is_capped_where_the_environment_is_not():
    env = sbq_envs.make("bumps-1d")
    assert evaluate(build(QMeasure, env), env, 2).lengths.tolist() == [1000, 1000]


def test_evaluation_points_widen_but_never_depend_on_the_length():
    protocol = Protocol(every=100, growth=0.5, episodes=1, max_steps=1)
    assert sorted({protocol.next_point(step) for step in range(1400)}) == [0, 100, 200, 300, 400, 600, 900, 1300, 1900]


@pytest.mark.parametrize("method", ["act", "update", "forward"])
@pytest.mark.parametrize("on_instance", [False, True])
def test_an_override_is_never_skipped(method, on_instance):
    env, calls = sbq_envs.make("dna-promoter"), []

    def override(self, *args, **options):
        calls.append(self.training)
        return getattr(QLearning, method)(self, *args, **options)

    agent = build(QLearning if on_instance else type("Sub", (QLearning,), {method: override}), env, epsilon=0)
    trainer = Trainer(agent, env)
    if on_instance:
        setattr(agent, method, override.__get__(agent))
    trainer.train(7)
    agent.fit([[0] * 6] * 2, [0, 1], [0, 0], [[1] * 6] * 2, [0, 0])
    evaluate(agent, env, 1, max_steps=3)
    assert calls == ([True] * 9 if method == "update" else [True] * 7 + [False] * 3) and agent.steps == 9


def test_an_environments_override_or_wrapper_is_never_skipped():
    class Generous(DnaPromoter):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + 5, *rest

    for env in (Generous(), gymnasium.wrappers.TransformReward(DnaPromoter(), lambda reward: reward + 5)):
        trainer = Trainer(build(QLearning, env), env, eval_every=50, eval_episodes=1).train(50)
        assert trainer.agent.table().values.max() >= 5 and "normalised_return" not in trainer.history[0]


def test_a_callback_can_stop_a_run():
    env = sbq_envs.make("dna-promoter")
    stop = [lambda trainer: trainer.history[-1]["mean_return"] < 0.9]
    trainer = Trainer(build(SBQ, env), env, eval_every=500, callbacks=stop).train(10**7)
    assert trainer.steps == trainer.history[-1]["step"] < 50_000


@pytest.mark.parametrize(
    ("cls", "tags"),
    [
        (SBQ, {"train/td_error", "train/pairs_visited", "train/mean_beta", "train/max_beta_qk"}),
        (QMeasure, {"train/td_error", "train/atoms"}),
        (DQN, {"train/loss", "train/learning_rate"}),
    ],
)
def test_what_is_logged(cls, tags, tmp_path):
    env = sbq_envs.make("four-room", max_steps=20)
    history = Trainer(build(cls, env), env, tmp_path, eval_every=100, eval_episodes=2).train(250).history
    log = events(tmp_path)
    shared = {"rollout/ep_rew_mean", "rollout/ep_len_mean", "rollout/exploration_rate", "time/fps"}
    assert tags | shared | {"eval/mean_ep_length", "eval/normalised_return", "eval/q_error"} <= set(
        log.Tags()["scalars"]
    )
    assert [point.step for point in log.Scalars("eval/mean_reward")] == [0, 100, 200, 250]
    assert [point.value for point in log.Scalars("eval/mean_reward")] == pytest.approx(
        [row["mean_return"] for row in history]
    )
    assert log.Images("maps/values")[-1].step == 250 and log.PluginTagToContent("hparams")
    assert (tmp_path / "eval.csv").read_text().startswith("step,mean_return,")


class Crash(Exception):
    pass


def crash_at(step):
    def callback(trainer):
        if trainer.steps >= step:
            raise Crash

    return callback


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        *((cls, "four-room") for cls in LEARNERS),
        (QMeasure, "Pendulum-v1"),
        (SAC, "Pendulum-v1"),
        (DQN, "CartPole-v1"),
        (SBQ, "doorkey"),
    ],
)
def test_resuming_after_a_crash_equals_an_unbroken_run(cls, name, tmp_path):
    def trainer(folder, **options):
        env = sbq_envs.make(name)
        options |= {"eval_every": 100, "eval_episodes": 2, "eval_max_steps": 20}
        return Trainer(build(cls, env), env, tmp_path / folder, **options)

    whole = trainer("whole").train(600)
    trainer("broken").train(237)
    with pytest.raises(Crash):  # leaves rows and curves that are ahead of the checkpoint
        trainer("broken", callbacks=[crash_at(500)]).train(1000)
    resumed = trainer("broken")
    assert resumed.steps == 237
    assert_same_state(resumed.train(363).agent, whole.agent)
    assert_same_state(load(tmp_path / "broken"), whole.agent)
    assert (tmp_path / "broken/eval.csv").read_bytes() == (tmp_path / "whole/eval.csv").read_bytes()
    curves = [
        [(p.step, p.value) for p in events(tmp_path / run).Scalars("eval/mean_reward")] for run in ("whole", "broken")
    ]
    assert curves[0] == curves[1]


def test_an_environment_that_does_not_repeat_is_reported(tmp_path):
    Trainer(build(QLearning, Corridor()), Corridor(), tmp_path).train(3)
    changed = Corridor()
    changed.reward = 2.0
    with pytest.warns(UserWarning, match="did not repeat"):
        assert Trainer(build(QLearning, changed), changed, tmp_path).train(3).steps == 6


def test_ctrl_c_saves_at_the_step_where_it_fell(tmp_path):
    class Pressing(QLearning):
        def update(self, *transition):
            if self.steps == 76:
                os.kill(os.getpid(), signal.SIGINT)
            super().update(*transition)

    env = sbq_envs.make("dna-promoter")
    with pytest.raises(KeyboardInterrupt):
        Trainer(build(Pressing, env), env, tmp_path).train(10_000)
    assert load(tmp_path).steps == 77 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_folder_is_never_overwritten_or_shared(tmp_path):
    env = sbq_envs.make("dna-promoter")
    first, stale = (Trainer(build(QLearning, env), env, tmp_path) for _ in range(2))

    def intrude(_):
        with pytest.raises(InputError, match="another process is writing"):
            stale.train(5)

    first.callbacks.append(intrude)
    first.train(50)
    before = files_under(tmp_path)
    with pytest.raises(InputError, match="has since written"):
        stale.train(5)
    with pytest.raises(InputError, match=r"agent\.settings\.gamma is 0\.99 there and 0\.5 here"):
        Trainer(build(QLearning, env, gamma=0.5), env, tmp_path)
    with pytest.raises(InputError, match=r"env\.settings\.max_steps"):
        Trainer(build(QLearning, env), sbq_envs.make("dna-promoter", max_steps=9), tmp_path)
    with pytest.raises(InputError, match="would discard"):
        Trainer(Trainer(build(QLearning, env), env).train(9).agent, env, tmp_path)
    assert files_under(tmp_path) == before


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def save_half(_contents, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    env = sbq_envs.make("dna-promoter")
    trainer = Trainer(build(QLearning, env), env, tmp_path).train(50)
    monkeypatch.setattr(torch, "save", save_half)
    with pytest.raises(OSError, match=r"could not write .*checkpoint\.pt") as caught:
        trainer.train(50)
    assert caught.value.errno == errno.ENOSPC and load(tmp_path).steps == 50


@inline
def reset_rogue(params, state, stream):
    state[0] = 0


@inline
def step_rogue(params, state, action, stream):
    state[0] += params[0]
    return params[1], False


class Rogue(CompiledEnv):
    dynamics = Dynamics(reset_rogue, step_rogue)

    def __init__(self, stride, reward):
        super().__init__(spaces.MultiDiscrete([3]), spaces.Discrete(2), state=np.zeros(1), params=(stride, reward))


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.Wrapper], ids=["compiled", "interpreted"])
@pytest.mark.parametrize(
    ("stride", "reward", "message"),
    [(3.0, 0.0, "is 3"), (-1.0, 0.0, "is -1"), (np.nan, 0.0, "is nan"), (1.0, np.inf, "reward")],
)
def test_what_an_environment_returns_is_checked(wrap, stride, reward, message):
    env = wrap(Rogue(stride, reward))
    agent = build(QLearning, env)
    with pytest.raises(InputError, match=message):
        Trainer(agent, env).train(5)
    assert agent.steps == 0 and not agent.visits.any()


class OldGym(Corridor):
    def reset(self, seed=None):
        return self.obs


class FourTuple(Corridor):
    def step(self, action):
        return self.obs, 0.0, False, {}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (object(), "not a gymnasium.Env"),
        (OldGym(), "old Gym"),
        (FourTuple(), "old Gym"),
        (gymnasium.make("CartPole-v1"), "observation_space is"),
    ],
)
def test_the_wrong_kind_of_environment_is_named(env, message):
    agent = build(QLearning, Corridor(), epsilon=0)
    with pytest.raises(InputError, match=message):
        Trainer(agent, env).train(5)
    assert not cloned_state(agent)["visits"].any()


@inline
def step_drift(params, state, action, stream):
    state[0] = 0.7 * state[0] + 0.3 * action[0]
    return state[0], False


class Drift(CompiledEnv):
    dynamics = Dynamics(reset_rogue, step_drift)

    def __init__(self):
        super().__init__(spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,)), state=np.zeros(1), max_steps=50)


def test_float32_spaces_round_alike_in_both_loops():
    envs = Drift(), gymnasium.Wrapper(Drift())
    assert_same_state(*(Trainer(build(QMeasure, env), env).train(333).train(444).agent for env in envs))


@pytest.mark.parametrize("cls", [QLearning, AdaptiveSBQ])
def test_a_pretrained_a_loaded_and_a_changed_agent_all_resume(cls, tmp_path):
    env = sbq_envs.make("four-room")

    def pretrained():
        return Trainer(build(cls, env), env).train(100).agent

    first = Trainer(pretrained(), env, tmp_path).train(100)
    first.agent.epsilon = 0.5
    first.train(100)
    (tmp_path / "status.json").write_text("{")
    assert Trainer(pretrained(), env, tmp_path).train(100).agent.epsilon(0) == 0.5
    assert Trainer(load(tmp_path), env, tmp_path).train(100).agent.steps == 500


def test_wrappers_and_constructor_arguments_tell_environments_apart(tmp_path):
    class Paying(Corridor):
        def __init__(self, reward):
            super().__init__()
            self.reward = reward

    Trainer(build(QLearning, Corridor()), Paying(1.0), tmp_path).train(4)
    for other, name in ((Paying(2.0), "reward"), (gymnasium.wrappers.ClipReward(Paying(1.0), 0, 0.5), "wrappers")):
        with pytest.raises(InputError, match=name):
            Trainer(build(QLearning, other), other, tmp_path)
