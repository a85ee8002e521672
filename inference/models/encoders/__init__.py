"""Models that read a whole text or image in one pass, for embeddings and labels."""
