"""Structural Broadcasting Q-learning."""
