"""Looking into a step: which examples did what, and whether the objective depends on the split."""
