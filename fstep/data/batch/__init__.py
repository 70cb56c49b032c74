"""Examples to forests."""
