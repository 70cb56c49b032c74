"""Reserved for meshes, sharding and tensor-parallel plans. fstep trains in one process today."""
