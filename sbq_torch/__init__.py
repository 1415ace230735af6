"""Kernel RL."""
