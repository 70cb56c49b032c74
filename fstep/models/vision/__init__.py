"""Pictures in a model: the pass through its towers, and putting what they give into a forest."""
