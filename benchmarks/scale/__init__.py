"""What the engine itself costs, and how that grows with the corpus."""
