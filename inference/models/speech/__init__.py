"""Speech recognition with local models: chunking, batching and assembling transcripts."""
