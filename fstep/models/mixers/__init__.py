"""The layers that move information between tokens. All others work on each node alone."""
