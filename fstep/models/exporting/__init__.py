"""Writing trained weights for other libraries."""
