cdef class Deferred:
    # The children of a packed node, which exist only once something reads them.
    cdef dict unfold(self)
    cdef bint has_key(self, name) except -1


cdef object new_node(cls, dict children)
cdef object new_packed_node(cls, Deferred pack)
cdef Deferred pack_of(node)
cdef dict open_node(node)
