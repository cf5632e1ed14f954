"""Type-handler dispatch: each leaf goes to the first handler whose type it is an instance of."""

from cpython.object cimport Py_TYPE, PyObject, PyTypeObject

from treetensor_cy._walk.tags cimport Rules
from treetensor_cy._walk.lists cimport replace
from treetensor_cy._walk.structure cimport Structure, new_structure

from treetensor_cy._walk import errors


def dispatch(data, handlers, Rules rules not None):
    """`data` with each leaf replaced. Every leaf has its handler before the first one runs."""
    cdef Structure structure = new_structure()
    cdef list leaves = structure.read(data, rules, None), chosen = [None] * len(leaves)
    cdef dict by_type = {}
    cdef PyTypeObject* last_type = NULL
    cdef Py_ssize_t i = 0
    handler = None
    try:
        for i in range(len(leaves)):
            leaf = leaves[i]
            if Py_TYPE(leaf) != last_type:
                last_type = Py_TYPE(leaf)
                handler = by_type.get(type(leaf))
                if handler is None:
                    handler = by_type[type(leaf)] = first_match(leaf, handlers)
            replace(chosen, i, <PyObject*>handler)
        for i in range(len(leaves)):
            result = chosen[i](leaves[i])
            replace(leaves, i, <PyObject*>result)
    except Exception as error:
        errors.add_path(error, structure.path(i))
        raise
    return structure.build(leaves)


cdef object first_match(leaf, handlers):
    for leaf_type, handler in handlers.items():
        if isinstance(leaf, leaf_type):
            return handler
    raise NotImplementedError(f"Unsupported type: {type(leaf)}")
