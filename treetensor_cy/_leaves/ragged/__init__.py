"""Ragged leaves: tensors of different shapes in one buffer."""
