"""The built-in trackers. Each module imports its library, so it is imported only when a config names it."""
