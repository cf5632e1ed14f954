"""What a competent engineer writes without a library: recursion over plain dicts."""

from collections import OrderedDict


def apply(f, tree):
    return {k: apply(f, v) if isinstance(v, dict) else f(v) for k, v in tree.items()}


def copy_dicts(tree):
    return {k: copy_dicts(v) if isinstance(v, dict) else v for k, v in tree.items()}


def join(f, trees):
    return {
        k: join(f, [t[k] for t in trees]) if isinstance(v, dict) else f([t[k] for t in trees])
        for k, v in trees[0].items()
    }


def select(tree, rows):
    return {
        k: select(v, rows) if isinstance(v, dict) else v.index_select(0, rows)
        for k, v in tree.items()
    }


def write(tree, rows, values):
    for k, v in tree.items():
        if isinstance(v, dict):
            write(v, rows, values[k])
        else:
            v[rows] = values[k]
    return tree


def split(f, tree):
    parts = [split(f, v) if isinstance(v, dict) else f(v) for v in tree.values()]
    return [dict(zip(tree, row)) for row in zip(*parts)]


def flatten(tree, leaves=None):
    leaves = [] if leaves is None else leaves
    for v in tree.values():
        if isinstance(v, dict):
            flatten(v, leaves)
        else:
            leaves.append(v)
    return leaves


def unflatten(tree, leaves):
    return {
        k: unflatten(v, leaves) if isinstance(v, dict) else next(leaves) for k, v in tree.items()
    }


def dispatch(data, handlers):
    if isinstance(data, dict):
        return OrderedDict([(k, dispatch(v, handlers)) for k, v in data.items()])
    if isinstance(data, (list, tuple)):
        return type(data)([dispatch(v, handlers) for v in data])
    for cls, handler in handlers.items():
        if isinstance(data, cls):
            return handler(data)
    raise NotImplementedError(type(data))
