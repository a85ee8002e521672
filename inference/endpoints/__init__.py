"""Requests to a remote model: what is sent for a row, and how its response is read."""
