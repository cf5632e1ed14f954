"""Type dispatch: what a walk does with an object, decided once per type."""

cimport cython
from libc.string cimport memset

import torch

from treetensor_cy._core.node import Node

# Bounded, so that classes made on the fly are not kept alive for ever.
cdef Py_ssize_t MAX_CACHED_TYPES = 512


@cython.final
cdef class Rules:
    """Which types are nodes, for one family of walks."""

    def __cinit__(
        self, classify, bint for_tensors=False, bint lists_need_data=False, bint ordered_dicts=False
    ):
        self.classify = classify
        self.for_tensors = for_tensors
        self.lists_need_data = lists_need_data
        self.ordered_dicts = ordered_dicts
        self.cache = {}
        self.tensor_type = <PyTypeObject*>torch.Tensor

    cdef tuple lookup(self, cls):
        known = self.cache.get(cls)
        if known is None:
            answer = self.classify(cls)
            known = (int(answer), None) if isinstance(answer, int) else (<int>OTHER, answer)
            check_kind(known[0], cls)
            if len(self.cache) >= MAX_CACHED_TYPES:
                self.forget()
            self.cache[cls] = known
        return known

    cdef int remember(self, cls) except -1:
        cdef Kind kind = self.lookup(cls)[0]
        cdef size_t bucket = bucket_of(<PyObject*>cls)
        self.recent_types[bucket] = <PyObject*>cls
        self.recent_kinds[bucket] = kind
        return kind

    cdef object container_of(self, obj):
        return self.lookup(type(obj))[1]

    cpdef forget(self):
        """Drop the cached answers, after a registration has changed them."""
        memset(self.recent_types, 0, sizeof(self.recent_types))
        self.cache = {}

    def kind(self, obj):
        return kind_of(self, obj)


cdef int check_kind(int kind, cls) except -1:
    # The walk reads these types through the C API, unchecked.
    required = {TREE: Node, DICT: dict, LIST: list, TUPLE: tuple}.get(kind, object)
    if not issubclass(cls, required):
        raise TypeError(f"{cls.__name__} is not a {required.__name__}")
    return 0
