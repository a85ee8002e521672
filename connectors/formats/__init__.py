"""Input formats. `base` has their interface, and `registry` lists them."""
