"""Steps: what is done to a row after the backend, before it is written."""
