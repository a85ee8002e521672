"""`compare`: joins two outputs by id and shows how they differ."""
