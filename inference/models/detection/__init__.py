"""Object detection with any transformers model."""
