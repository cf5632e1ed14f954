"""The kinds of leaf, behind one protocol."""
