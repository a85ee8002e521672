"""Where workers run, and how many of them."""
