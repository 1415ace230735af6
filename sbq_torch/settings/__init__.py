"""Declaring, checking and storing settings."""
