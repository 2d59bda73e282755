"""A run: its file, its job, the loop, and resuming."""
