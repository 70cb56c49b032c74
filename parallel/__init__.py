"""Data, sharded and tensor parallelism. The layout changes speed and memory, never the result."""

from fstep.parallel.mesh import Mesh

__all__ = ["Mesh"]
