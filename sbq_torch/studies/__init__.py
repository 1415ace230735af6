"""Many runs: planning, running in parallel, tuning and reporting."""
