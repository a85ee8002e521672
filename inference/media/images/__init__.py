"""Images: decoding to upright RGB."""
