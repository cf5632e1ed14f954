"""`Buffer`: rows of a fixed layout, stored as records."""
