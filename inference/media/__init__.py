"""Audio and image decoding."""
