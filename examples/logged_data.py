"""Learn from a log of transitions, with no environment in the loop, and hand the policy over as a table."""

import numpy as np

import sbq_envs
from sbq_torch import PlanningSBQ, export_policy, fit_log

if __name__ == "__main__":
    env, rng, log = sbq_envs.make("perishable"), np.random.default_rng(0), []
    for episode in range(100):
        obs, _ = env.reset(seed=episode)
        for _ in range(100):
            order = int(np.clip(9 - obs.sum() + rng.integers(-3, 4), 0, 10))  # a rule of thumb, loosely kept
            next_obs, reward, terminated, _, _ = env.step(order)
            log.append((obs, order, reward, next_obs, terminated, episode))
            obs = next_obs
    *columns, episodes = (np.array(column) for column in zip(*log, strict=True))

    agent = PlanningSBQ(env.observation_space, env.action_space, seed=0)
    result = fit_log(agent, *columns, episodes=episodes)
    print(result)
    assert result.improved
    export_policy(agent, "policy.csv")
