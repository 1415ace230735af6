"""The random and best returns of each benchmark, as listed in docs/environments.md."""

import sbq_envs
from sbq_torch.tasks.description import score_range_of
from sbq_torch.tasks.layers import episode_cap

if __name__ == "__main__":
    for name in sbq_envs.BENCHMARKS:
        env = sbq_envs.make(name)
        if scores := score_range_of(env, episode_cap(env)):
            print(f"{name:<16} random {scores.random:10.3f}   best {scores.best:10.3f}")
    print(f"so101-reach: {sbq_envs.make('so101-reach').reachable_share():.0%} of targets are within reach")
