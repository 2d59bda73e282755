"""Attention, routing and losses: plain definitions, and the fast paths that stand in for them."""
