"""Speech recognition with any local model: windows in, timed text out."""
