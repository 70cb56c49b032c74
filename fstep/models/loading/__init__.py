"""From a name to weights, and the probe that chooses how they run."""
