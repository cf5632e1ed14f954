"""Type dispatch: what a walk does with an object, decided once per type."""

cimport cython
from libc.string cimport memset

import torch
from torch.utils._pytree import SUPPORTED_NODES

from treetensor_cy._walk.node import Node

# Bounded, so that classes made on the fly are not kept alive for ever.
cdef Py_ssize_t MAX_CACHED_TYPES = 512
cdef dict TORCH_NODES = SUPPORTED_NODES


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

    cdef int refresh(self) except -1:
        """A class may be registered with torch's pytree at any time."""
        if self.torch_nodes != len(TORCH_NODES):
            self.torch_nodes = len(TORCH_NODES)
            self.forget()
        return 0

    cdef tuple lookup(self, cls):
        known = self.cache.get(cls)
        if known is None:
            answer = self.classify(cls)
            known = (int(answer), None) if isinstance(answer, int) else (<int>OTHER, answer)
            check_tag(known[0], cls)
            if len(self.cache) >= MAX_CACHED_TYPES:
                self.forget()
            self.cache[cls] = known
        return known

    cdef int remember(self, cls) except -1:
        cdef Tag tag = self.lookup(cls)[0]
        cdef size_t bucket = bucket_of(<PyObject*>cls)
        self.recent_types[bucket] = <PyObject*>cls
        self.recent_tags[bucket] = tag
        return tag

    cdef object container_of(self, obj):
        return self.lookup(type(obj))[1]

    cpdef forget(self):
        """Drop the cached answers, after a registration has changed them."""
        memset(self.recent_types, 0, sizeof(self.recent_types))
        self.cache = {}

    def tag(self, obj):
        return tag_of(self, obj)


cdef int check_tag(int tag, cls) except -1:
    # The walk reads these types through the C API, unchecked.
    required = {TREE: Node, DICT: dict, LIST: list, TUPLE: tuple}.get(tag, object)
    if not issubclass(cls, required):
        raise TypeError(f"{cls.__name__} is not a {required.__name__}")
    return 0
