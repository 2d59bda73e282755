"""Attention: the op in `causal.py`, its kernels, and its forms over split positions."""
