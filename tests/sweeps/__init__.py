"""The sweeps that tests/sweeps runs."""
