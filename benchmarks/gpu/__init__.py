"""Checks and times the CUDA paths on random weights. It needs only torch and transformers."""
