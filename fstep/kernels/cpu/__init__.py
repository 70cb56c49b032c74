"""Kernels for fp32 on a CPU."""
