"""Parakeet beside transformers, ONNX Runtime and faster-whisper."""
