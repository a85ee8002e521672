"""How each kind of answer is shown and compared, for `report`, `compare`, `export` and `plan`.

`reviewer.py` has the interface and its generic default, and `registry.py` picks one for a task.
"""
