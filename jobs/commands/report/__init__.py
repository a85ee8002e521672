"""`report`: writes an HTML page about one output."""
