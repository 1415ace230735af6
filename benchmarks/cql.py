"""d3rlpy's discrete CQL on one log. `log_study.py` runs this with a Python of its own, since d3rlpy pins Gymnasium.

python benchmarks/cql.py LOG.npz RESULT.npz ALPHA STEPS SEED
"""

import sys
import time

import d3rlpy
import numpy as np
import torch

if __name__ == "__main__":
    torch.set_num_threads(1)
    log, (alpha, steps, seed) = np.load(sys.argv[1]), map(float, sys.argv[3:])
    d3rlpy.seed(int(seed))
    started, episodes = time.process_time(), log["episodes"]
    dataset = d3rlpy.dataset.MDPDataset(
        log["obs"].astype(np.float32),
        log["actions"],
        log["rewards"],
        terminals=np.zeros(len(episodes)),
        timeouts=np.diff(episodes, append=-1) != 0,
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=int(log["action_count"]),
    )
    # Its own defaults are for Atari: they would hardly move the target network in this many steps.
    agent = d3rlpy.algos.DiscreteCQLConfig(
        gamma=float(log["gamma"]),
        alpha=alpha,
        learning_rate=3e-4,
        batch_size=128,
        target_update_interval=100,
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        reward_scaler=d3rlpy.preprocessing.StandardRewardScaler(),
    ).create()
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    agent.fit(dataset, n_steps=int(steps), n_steps_per_epoch=int(steps), **quiet)
    seconds = time.process_time() - started
    np.savez(sys.argv[2], actions=agent.predict(log["states"].astype(np.float32)), seconds=seconds)
