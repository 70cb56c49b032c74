"""Proving on a short input that a fast path, or a split into chunks, gives what the model's own forward does."""
