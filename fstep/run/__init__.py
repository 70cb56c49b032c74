"""A whole run: its config and folder, the one loop, and the callbacks that evaluate, log, save and stop."""
