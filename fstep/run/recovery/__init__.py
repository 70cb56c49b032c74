"""Losing no step to a lack of memory, to an error on any rank, or to a signal."""
