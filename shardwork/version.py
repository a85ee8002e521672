"""The release's version. Each run records it in its output."""

__version__ = "0.2.0"
