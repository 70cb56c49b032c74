"""Examples to one step's examples."""
