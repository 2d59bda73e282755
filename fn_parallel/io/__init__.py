"""Checkpoints, Hugging Face files and training data. Imports `core`."""
