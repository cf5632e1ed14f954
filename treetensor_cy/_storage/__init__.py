"""Pickles and files."""
