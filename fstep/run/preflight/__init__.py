"""All that a run reads and checks before its weights load: its folder, its starting model, its data and its code."""
