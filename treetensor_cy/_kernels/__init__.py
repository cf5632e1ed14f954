"""Fast paths that move the bytes of many leaves without one torch call per leaf."""
