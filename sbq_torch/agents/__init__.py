"""The agent contract, and a folder for each method."""
