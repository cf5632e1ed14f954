"""Trees whose fields are declared."""
