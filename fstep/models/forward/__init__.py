"""Running one microbatch."""
