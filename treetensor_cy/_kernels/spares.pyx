"""Small tensors that died with their tree, kept to be the next result of their shape.

Making and freeing a tensor takes five allocations, and longer than most loops over a small one.

A tensor is kept only if we made it, the dying node is its last owner, and every word of its C++
objects is what it was when new. Those words hold all reference counts, so a view, an exported
array or a saved gradient rules it out, as does any change that torch made to it.
"""

from cpython.dict cimport PyDict_Next
from cpython.object cimport Py_TYPE, PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy
from libcpp.vector cimport vector

from treetensor_cy._kernels.impl cimport Fields, impl_of, search
from treetensor_cy._kernels.symbols cimport has_default_dispatch_keys
from treetensor_cy._kernels.torch_state cimport Access, torch_access
from treetensor_cy._walk.node cimport offset_of

import torch

from treetensor_cy._kernels.torch_state import plain_torch
from treetensor_cy._walk.node import Node


cdef extern from "Python.h":
    ctypedef struct TypeSlots "PyTypeObject":
        void (*tp_finalize)(PyObject*) noexcept
        Py_ssize_t tp_weaklistoffset

    void PyObject_GC_Track(void*)
    void PyObject_GC_UnTrack(void*)


cdef extern from *:
    """
    static int stop_at_first(PyObject*, void*) { return 1; }
    static int has_attributes(PyObject* object) {
    #if PY_VERSION_HEX >= 0x030D0000  // where asking for the dict would make one
        if (PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_MANAGED_DICT))
            return PyObject_VisitManagedDict(object, stop_at_first, nullptr);
    #endif
        PyObject** attributes = _PyObject_GetDictPtr(object);
        return attributes != nullptr && *attributes != nullptr;
    }
    """
    bint has_attributes(PyObject*)


cdef enum:
    MAX_SPARE_BYTES = 1 << 16
    MAX_HELD_BYTES = 1 << 20
    BYTES_OF_OBJECTS = 512  # about what a tensor takes besides its elements
    BIRTHS = 1021
    SHELVES = 251
    MAX_TENSOR_WORDS = 25
    MAX_STORAGE_WORDS = 16
    VERSION_WORDS = 3


ctypedef void* void_pointer


cdef struct Birth:
    PyObject* tensor  # only compared: it may be long gone
    uint64_t form
    int64_t version[VERSION_WORDS]
    int64_t storage[MAX_STORAGE_WORDS]
    int64_t impl[MAX_TENSOR_WORDS]


cdef struct Shelf:
    uint64_t form      # of the tensor that was last asked of this shelf
    int64_t size       # the memory that each of that form takes
    bint is_in_demand  # it was asked for before that too. Shapes that keep changing get no spares.


cdef Access* access = torch_access()
cdef Fields fields = access.fields
cdef Py_ssize_t CHILDREN = offset_of(Node, "__children__")
cdef size_t version_field = 0, storage_words = 0
cdef bint is_usable = False

# By address. A tensor whose entry a later one takes is freed as usual.
cdef Birth births[BIRTHS]
cdef Shelf shelves[SHELVES]
cdef vector[vector[void_pointer]] stock = vector[vector[void_pointer]](SHELVES)
cdef int64_t held_bytes = 0


cdef inline Birth* birth_of(PyObject* tensor) noexcept:
    return &births[(<size_t>tensor >> 4) % BIRTHS]


cdef inline uint64_t form_of(int code, int ndim, int64_t* shape) noexcept:
    """A hash of dtype and shape."""
    cdef uint64_t form = 1 + code + (ndim << 8)  # never the 0 of an unused shelf
    cdef int dim
    for dim in range(ndim):
        form = form * 0x9E3779B97F4A7C15ULL + shape[dim]
    return form


cdef inline bint may_be_spare(int ndim) except -1:
    """Not in inference mode, whose tensors are of another kind."""
    return is_usable and ndim <= fields.max_ndim and has_default_dispatch_keys()


cdef void record(PyObject* tensor, Birth* birth) noexcept:
    cdef int64_t* impl = impl_of(tensor)
    birth.tensor = tensor
    memcpy(birth.impl, impl, 8 * (fields.keys + 1))
    memcpy(birth.storage, <void*>impl[fields.storage], 8 * storage_words)
    memcpy(birth.version, <void*>impl[version_field], 8 * VERSION_WORDS)


cdef bint is_as_born(PyObject* tensor, Birth* birth) noexcept:
    if birth.tensor != tensor:
        return False
    cdef int64_t* impl = impl_of(tensor)
    return (
        memcmp(birth.impl, impl, 8 * (fields.keys + 1)) == 0
        and memcmp(birth.storage, <void*>impl[fields.storage], 8 * storage_words) == 0
        and memcmp(birth.version, <void*>impl[version_field], 8 * VERSION_WORDS) == 0
    )


cdef int note_new(tensor) except -1:
    cdef int64_t* impl = impl_of(<PyObject*>tensor)
    if not may_be_spare(impl[fields.ndim]):
        return 0
    cdef uint64_t form = form_of(impl[fields.dtype] & 255, impl[fields.ndim], impl + fields.sizes)
    cdef Birth* birth = birth_of(<PyObject*>tensor)
    if shelves[form % SHELVES].form == form and shelves[form % SHELVES].is_in_demand:
        record(<PyObject*>tensor, birth)
        birth.form = form
    return 0


cdef object take_spare(int code, int ndim, int64_t* shape, int64_t size):
    global held_bytes
    if size > MAX_SPARE_BYTES or not may_be_spare(ndim):
        return None
    cdef uint64_t form = form_of(code, ndim, shape)
    cdef size_t at = form % SHELVES
    if shelves[at].form != form:
        clear_shelf(at, Shelf(form, size + BYTES_OF_OBJECTS, False))
        return None
    shelves[at].is_in_demand = True
    if stock[at].empty():
        if held_bytes + shelves[at].size > MAX_HELD_BYTES:
            drop_spares()  # the program has moved on to other shapes
        return None
    cdef int64_t* impl = impl_of(<PyObject*>stock[at].back())
    if impl[fields.ndim] != ndim or impl[fields.dtype] & 255 != code:
        return None
    if ndim > 0 and memcmp(impl + fields.sizes, shape, 8 * ndim) != 0:
        return None
    tensor = <object>stock[at].back()
    stock[at].pop_back()
    Py_DECREF(tensor)
    PyObject_GC_Track(<PyObject*>tensor)
    held_bytes -= shelves[at].size
    return tensor


cdef void clear_shelf(size_t at, Shelf replacement) noexcept:
    global held_bytes
    cdef vector[void_pointer] dropped
    if not stock[at].empty():
        dropped.swap(stock[at])
    held_bytes -= dropped.size() * shelves[at].size
    shelves[at] = replacement
    for tensor in dropped:  # last, since freeing a tensor lets other threads run
        Py_DECREF(<object>tensor)


cdef inline bint has_attributes_or_weak_references(PyObject* tensor) noexcept:
    cdef Py_ssize_t weak_list = (<TypeSlots*>tensor.ob_type).tp_weaklistoffset
    if has_attributes(tensor):
        return True
    return weak_list != 0 and (<PyObject**>(<char*>tensor + weak_list))[0] != NULL


cdef void keep_leaves(PyObject* node) noexcept:
    """A node's finalizer. It calls no Python: that could revive the node, or lose an exception."""
    global held_bytes
    cdef PyObject* children = (<PyObject**>(<char*>node + CHILDREN))[0]
    cdef PyObject* leaf
    cdef Birth* birth
    cdef size_t at
    cdef Py_ssize_t position = 0
    # The collector finalizes a node that the rest of its cycle can still reach.
    if node.ob_refcnt != 1 or children == NULL or children.ob_refcnt != 1:
        return
    while PyDict_Next(<object>children, &position, NULL, &leaf):
        if <PyObject*>Py_TYPE(<object>leaf) != access.tensor_type or leaf.ob_refcnt != 1:
            continue
        if impl_of(leaf)[fields.autograd] != 0:  # a view, told without a look at its birth
            continue
        birth = birth_of(leaf)
        if not is_as_born(leaf, birth) or has_attributes_or_weak_references(leaf):
            continue
        at = birth.form % SHELVES
        if shelves[at].form == birth.form and held_bytes + shelves[at].size <= MAX_HELD_BYTES:
            stock[at].push_back(leaf)
            Py_INCREF(<object>leaf)
            PyObject_GC_UnTrack(leaf)  # so that `gc.get_objects` cannot hand it out
            held_bytes += shelves[at].size


def keep_spares_of(cls):
    """For a tree class, unless it has a `__del__`."""
    cdef TypeSlots* slots = <TypeSlots*><PyObject*>cls
    if is_usable and issubclass(cls, Node) and slots.tp_finalize == NULL:
        slots.tp_finalize = keep_leaves


def spare_bytes():
    return held_bytes


def drop_spares():
    cdef size_t at
    for at in range(SHELVES):
        clear_shelf(at, shelves[at])


cdef bint sees_every_owner() except -1:
    """Finds the version counter and the end of the storage, and tries each kind of sharing."""
    global version_field, storage_words
    cdef Birth birth
    with torch.inference_mode():
        unversioned = torch.empty(1, device="cpu")
    probe = torch.empty(1, device="cpu")
    storage = probe.untyped_storage()
    cdef int64_t* impl = impl_of(<PyObject*>probe)
    cdef int64_t* other = impl_of(<PyObject*>unversioned)
    try:
        storage_words = 1 + search(<int64_t*>impl[fields.storage], MAX_STORAGE_WORDS, id(storage))
        (version_field,) = [word for word in range(fields.ndim) if impl[word] and not other[word]]
    except (LookupError, ValueError):
        return False
    for share in (torch.Tensor.detach, torch.to_dlpack, torch.Tensor.zero_, lambda x: x.data):
        probe = torch.empty(1, device="cpu")
        record(<PyObject*>probe, &birth)
        storage = share(probe)
        if is_as_born(<PyObject*>probe, &birth):
            return False
    return True


if access.table != NULL and fields.keys < MAX_TENSOR_WORDS:
    with plain_torch():
        is_usable = sees_every_owner()
