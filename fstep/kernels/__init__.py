"""Tensors in, tensors out. The faster kernels are checked against `reference`."""
