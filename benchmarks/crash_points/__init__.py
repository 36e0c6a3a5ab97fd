"""Exhaustive crash testing of the run store, without Ray. See `__main__.py`."""
