"""Tasks, media encoding and the backends that answer rows."""
