"""A run: its file, its job, the loop, and resuming."""

from fn_parallel.train.launching import run

__all__ = ["run"]
