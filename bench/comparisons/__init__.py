"""A module for each comparison. `python -m bench NAME` calls its `main`, and lists the first line of its docstring."""
