"""`verify`: a spec held to float64 on one device. Start with `passes.py`."""
