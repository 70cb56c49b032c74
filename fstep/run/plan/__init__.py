"""What a run will need of its device, worked out from shapes alone, and the layout that it then gets."""
