from cpython.object cimport Py_TYPE, PyObject, PyTypeObject


cpdef enum Tag:
    # Leaves. From ARRAY on, they make the list that holds them a node.
    CONSTANT
    NUMBER
    ARRAY
    COLUMN
    TENSOR
    # Nodes.
    TREE
    DICT
    LIST
    TUPLE
    OTHER  # taken apart by a `Container`


cdef class Rules:
    cdef readonly object classify       # type -> Tag or Container
    cdef readonly bint for_tensors      # keys are strings, and lists pair with tuples
    cdef readonly bint lists_need_data  # a list of plain values is a leaf
    cdef readonly bint ordered_dicts    # a dict is rebuilt as an OrderedDict
    cdef dict cache                     # type -> (tag, Container or None)
    cdef PyTypeObject* tensor_type
    cdef PyObject* recent_types[256]    # direct-mapped front of `cache`, which owns them
    cdef Tag recent_tags[256]
    cdef Py_ssize_t torch_nodes         # how many types torch's pytree had at the last look

    cdef int refresh(self) except -1
    cdef tuple lookup(self, cls)
    cdef int remember(self, cls) except -1
    cdef object container_of(self, obj)
    cpdef forget(self)


cdef inline size_t bucket_of(void* cls) noexcept:
    return <unsigned long long><size_t>cls * 0x9E3779B97F4A7C15ULL >> 56


cdef inline int known_tag(Rules rules, PyObject* obj) noexcept:
    """OTHER also for a type that was not met lately. It runs no code, so `obj` may be borrowed."""
    cdef PyTypeObject* cls = obj.ob_type
    if cls == rules.tensor_type:
        return TENSOR
    cdef size_t bucket = bucket_of(cls)
    return rules.recent_tags[bucket] if rules.recent_types[bucket] == <PyObject*>cls else OTHER


cdef inline int tag_of(Rules rules, obj) except -1:
    cdef int tag = known_tag(rules, <PyObject*>obj)
    if tag != OTHER or rules.recent_types[bucket_of(Py_TYPE(obj))] == <PyObject*>Py_TYPE(obj):
        return tag
    return rules.remember(type(obj))
