"""Environments: compiled ones, exact models, and what the trainer needs to know of any."""
