"""Images: decoding to upright RGB, and cutting into tiles."""
