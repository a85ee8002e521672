"""From a listing of the corpus to units, and from units to the work that is left."""
