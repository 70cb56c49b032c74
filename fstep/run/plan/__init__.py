"""What a run will need of its device, worked out from shapes alone."""
