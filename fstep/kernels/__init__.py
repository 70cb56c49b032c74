"""Tensors in, tensors out. Each operation has a reference, and faster kernels that `choice` proves against it."""
