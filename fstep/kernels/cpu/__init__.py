"""Kernels for a CPU, in fp32 and in bf16."""
