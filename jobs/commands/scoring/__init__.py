"""Accuracy against references, for `report` and `compare`."""
