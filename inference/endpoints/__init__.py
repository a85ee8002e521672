"""The backends that call an endpoint: what is sent for a row, and how its answer is read."""
