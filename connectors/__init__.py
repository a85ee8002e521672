"""All I/O: stores, listing, input formats, parts, endpoints and cloud batch services."""
