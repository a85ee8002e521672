"""Audio: decoding to 16 kHz mono, and cutting at pauses."""
