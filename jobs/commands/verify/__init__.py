"""`verify`: checks that each row of the corpus is in the output exactly once."""
