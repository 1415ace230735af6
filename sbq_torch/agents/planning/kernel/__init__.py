"""The learned kernel: decision trees that say which pairs behave alike, and what they then do."""
