"""fstep: a functional training core on PyTorch."""
