"""Files, checkpoints and run folders, in every released format."""
