"""Mixture of experts: choosing experts, sending tokens to them, and running them."""
