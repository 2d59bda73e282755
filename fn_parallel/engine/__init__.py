"""Gradients over micro-batches, the block loop, the global norm and donation. Imports `core`."""
