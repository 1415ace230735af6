"""Stable-Baselines3's DQN and SAC, and the random agent."""
