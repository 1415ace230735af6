"""Agents that keep counts of their transitions, and plan on them."""
