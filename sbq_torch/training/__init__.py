"""One agent on one environment: the rollout loop, evaluation, logging and resuming."""
