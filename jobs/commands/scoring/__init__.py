"""Accuracy against references (WER and mAP), for `report` and `compare`."""
