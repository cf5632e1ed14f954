"""Storage, the one walk and type dispatch. Knows nothing of what an operation means."""
