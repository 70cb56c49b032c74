"""The sweeps that scripts/sweep.py runs."""
