"""`plan` and `search`: the real step, run with no data. Start with `costs.py`."""
