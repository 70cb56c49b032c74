"""Pictures in rows: finding them, knowing them by their content, and the model's processor."""
