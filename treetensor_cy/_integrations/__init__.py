"""Trees in the rest of a training stack: loaders, pickles, files and transforms."""
