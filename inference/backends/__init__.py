"""The backends: what answers a row. `base` has their protocol, and `registry` lists them."""
