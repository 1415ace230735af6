"""AdaptiveSBQ."""
