"""An output folder: its stored format, and reading and changing it."""
