"""Training data, from files to the batch of each step. Imports `core` and `storage`."""

from fn_parallel.data.loading import batches, read
from fn_parallel.data.packing import Dataset
from fn_parallel.data.rows import batch

__all__ = ["Dataset", "batch", "batches", "read"]
