"""Learn from a log of transitions, with no environment in the loop."""

import numpy as np

import sbq_envs
from sbq_torch import QLearning, evaluate

if __name__ == "__main__":
    env, rng, log = sbq_envs.make("taxi"), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    for action in rng.integers(6, size=30_000).tolist():
        next_obs, reward, terminated, truncated, _ = env.step(action)
        log.append((obs, action, reward, next_obs, terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    columns = [np.array(column) for column in zip(*log, strict=True)]

    agent = QLearning(env.observation_space, env.action_space, alpha=1.0, initial_value=-100, seed=0)
    for _ in range(30):
        agent.fit(*columns)
    score = np.median(evaluate(agent, env).returns)
    print("median return:", score)
    assert score > 5
