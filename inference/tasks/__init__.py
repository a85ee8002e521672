"""The tasks: what is asked of a row. `base` has their record, and `registry` lists them."""
