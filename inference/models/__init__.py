"""Local PyTorch models: finding their files, loading them and running them."""
