"""Base classes that exist only for type checkers."""
