"""Durable files, checkpoints and Hugging Face folders. Imports `core`."""
