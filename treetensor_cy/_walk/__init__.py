"""The walk: tree storage, type tags, matching, and one call bound leaf by leaf."""
