"""What a run measures, and where it sends that: the console, `metrics.jsonl` and trackers."""
