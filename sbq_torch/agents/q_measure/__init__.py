"""Q-measure-learning."""
