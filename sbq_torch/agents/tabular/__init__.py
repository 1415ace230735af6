"""What agents with tables share, and Q-learning."""
