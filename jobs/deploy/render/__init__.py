"""Writes the files that other systems run a job from."""
