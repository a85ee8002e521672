"""`export`: copies an output's rows into another format."""
