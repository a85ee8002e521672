"""One client for each service: its wire format and its error table, with no retries."""
