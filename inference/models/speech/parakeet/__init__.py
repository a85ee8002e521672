"""NVIDIA's Parakeet: a FastConformer encoder with a TDT, RNN-T or CTC head."""
