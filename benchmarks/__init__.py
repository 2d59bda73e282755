"""Benchmarks of fn-parallel beside other trainers. Run them from the repository's root."""
