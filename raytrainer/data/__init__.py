"""Reads the user's data into Arrow tables, validates it, and produces training examples."""
