"""Trees in the rest of a training stack: loaders, modules, transforms and many processes."""
