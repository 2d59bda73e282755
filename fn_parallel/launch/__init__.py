"""Starting ranks, and ending them together. Imports `core`."""
