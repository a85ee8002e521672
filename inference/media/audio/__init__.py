"""Audio processing: decoding to 16 kHz mono, voice activity detection and chunking."""
