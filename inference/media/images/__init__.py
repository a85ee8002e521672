"""Image processing: decoding to upright RGB."""
