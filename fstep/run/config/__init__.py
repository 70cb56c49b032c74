"""A run's config: its keys, and reading and checking it. Nothing here imports torch."""
