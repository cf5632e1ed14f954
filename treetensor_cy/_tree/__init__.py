"""The tree classes, and the wrappers generated from torch and numpy."""
