"""Any `nn.Module` as a model. Start with `wrapper.py`."""
