"""The command line, its config and the one training loop."""
