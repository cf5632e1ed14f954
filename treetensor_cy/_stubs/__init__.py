"""Writes the stubs of the generated names: `python -m treetensor_cy._stubs`."""
