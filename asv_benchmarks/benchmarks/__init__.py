"""The asv suite. `cases` defines the work, once, for asv and for the comparison table."""
