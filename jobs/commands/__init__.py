"""The commands other than `run`, `retry` and those that deploy."""
