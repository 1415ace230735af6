"""Stable-Baselines3's DQN, and the random agent."""
