"""Errors, settings, loading users' functions, and hiding secrets. Nothing here imports torch."""
