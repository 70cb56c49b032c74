"""`fstep check-gpu`: checking and timing fstep on a GPU, on random models and without a network."""
