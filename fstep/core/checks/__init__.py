"""The checks that catch a loss function, or a program on several ranks, that would train wrongly in silence."""
