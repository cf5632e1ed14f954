"""A Column's storage. Each function runs without Python code, so threads and signals see it whole.

Row `i` of a Column is `cells[slots[i]]`. An operation moves the integer slots as it moves the
tensors, and a view shares the cells, so that writing to a slice of a batch reaches the batch.
The classes are plain Python ones, because torch.compile has to construct them.
"""

cimport cython
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject, visitproc

from treetensor_cy._kernels.links cimport new_cell_view
from treetensor_cy._walk.node cimport fill, offset_of, slot

import os

import numpy as np

from treetensor_cy._walk import containers


cdef extern from "Python.h":
    object PyType_GenericAlloc(type, Py_ssize_t)
    Py_ssize_t Py_REFCNT(PyObject*)

cnp.import_array()

# Most Columns number their slots alike, so the short ones share these.
cdef dict NUMBERS_BY_SHAPE = {}
cdef Py_ssize_t MAX_SHARED_NUMBERS = 4096, MAX_SHARED_SHAPES = 64


@cython.final
@cython.freelist(8)
cdef class Sealed:
    """Hides an array from torch.compile, which would take it for a tensor."""


cdef int visit_cells(PyObject* box, visitproc visit, void* argument) except -1:
    """numpy hides an array's objects from the collector, so a cycle through a cell would leak."""
    cdef PyObject* owner = <PyObject*>(<Sealed>box).array
    if owner == NULL or owner == <PyObject*>None or Py_REFCNT(owner) > 1:
        return 0
    if cnp.PyArray_BASE(<cnp.ndarray>owner) != NULL:
        owner = cnp.PyArray_BASE(<cnp.ndarray>owner)
    # Only if the box alone keeps the cells alive.
    if Py_REFCNT(owner) > 1 or not cnp.PyArray_CheckExact(<object>owner):
        return 0
    if not cnp.PyArray_CHKFLAGS(<cnp.ndarray>owner, cnp.NPY_ARRAY_OWNDATA):
        return 0
    if cnp.PyArray_TYPE(<cnp.ndarray>owner) != cnp.NPY_OBJECT:
        return 0
    cdef PyObject** cells = <PyObject**>cnp.PyArray_DATA(<cnp.ndarray>owner)
    cdef Py_ssize_t i
    cdef int outcome = 0
    for i in range(cnp.PyArray_SIZE(<cnp.ndarray>owner)):
        outcome = 0 if cells[i] == NULL else visit(cells[i], argument)
        if outcome != 0:
            break
    return outcome


(<PyTypeObject*>Sealed).tp_traverse = visit_cells


cdef inline Sealed sealed(cnp.ndarray array):
    cdef Sealed box = Sealed.__new__(Sealed)
    box.array = array
    return box


class Store:
    """The cells that a Column and its views share.

    numbers: the slots that it was made with, which name each cell once.
    is_lent: another store has the same cells, until one of them writes.
    source:  the store of a tree that shares some of its tensors with this one's, or None.
    process: the `Process` that made it, or None if it came through a pipe.
    viewers: the single rows that show its cells. It is not set until there is one.
    pins:    see `_leaves/pins.py`. It is not set for most.
    """

    __slots__ = ("cells", "numbers", "is_lent", "source", "process", "viewers", "pins")


class Process:
    """Stands for one process. Each forked child gets its own."""

    current = None


class ColumnBase(containers.PerRow):
    """`covers_more`: each value also labels data that the tree beside it does not show."""

    __slots__ = ("_store", "_slots", "_shape", "_covers_more")


cdef Py_ssize_t CELLS = offset_of(Store, "cells"), IS_LENT = offset_of(Store, "is_lent")
cdef Py_ssize_t SOURCE = offset_of(Store, "source"), PROCESS = offset_of(Store, "process")
cdef Py_ssize_t STORE = offset_of(ColumnBase, "_store"), SLOTS = offset_of(ColumnBase, "_slots")
cdef Py_ssize_t SHAPE = offset_of(ColumnBase, "_shape"), NUMBERS = offset_of(Store, "numbers")
cdef Py_ssize_t COVERS_MORE = offset_of(ColumnBase, "_covers_more")
cdef Py_ssize_t VIEWERS = offset_of(Store, "viewers"), PINS = offset_of(Store, "pins")
cdef object store_type = Store, column_base = ColumnBase, this_process


def _start_process():
    global this_process
    this_process = Process.current = Process()


_start_process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_process)


cdef inline object field(instance, Py_ssize_t offset):
    if slot(instance, offset)[0] == NULL:
        raise AttributeError("this Column was not initialised")
    return <object>slot(instance, offset)[0]


cdef inline cnp.ndarray cells_of(store):
    return (<Sealed?>field(store, CELLS)).array


cdef cnp.ndarray cells_of_column(column):
    return cells_of(field(column, STORE))


cdef cnp.ndarray slots_of(column):
    return (<Sealed?>field(column, SLOTS)).array


cdef inline int check_column(column) except -1:
    if not PyObject_TypeCheck(column, <PyTypeObject*>column_base):
        raise TypeError(f"expected a Column, got {type(column).__name__}")
    return 0


cdef object new_store(Sealed cells, Sealed numbers, bint is_lent):
    store = PyType_GenericAlloc(store_type, 0)
    fill(store, CELLS, cells)
    fill(store, NUMBERS, numbers)
    fill(store, IS_LENT, is_lent)
    fill(store, SOURCE, None)
    fill(store, PROCESS, this_process)
    return store


cdef object fill_column(column, store, Sealed slots, tuple shape, bint covers_more):
    fill(column, STORE, store)
    fill(column, SLOTS, slots)
    fill(column, SHAPE, shape)
    fill(column, COVERS_MORE, covers_more)
    return column


cdef object blank_like(column):
    return PyType_GenericAlloc(type(column), 0)


def take_over(column, cnp.ndarray values not None):
    """Make `column` the owner of an array of objects."""
    check_column(column)
    if cnp.PyArray_TYPE(values) != cnp.NPY_OBJECT:
        raise TypeError("expected an array of objects")
    cells = np.ascontiguousarray(values).reshape(-1)
    return owning(column, cells, cnp.PyArray_NDIM(values), <int64_t*>cnp.PyArray_DIMS(values))


cdef inline tuple as_tuple(int ndim, int64_t* shape):
    return (shape[0],) if ndim == 1 else tuple([shape[dim] for dim in range(ndim)])


cdef object owning(column, cnp.ndarray cells, int ndim, int64_t* shape):
    cdef tuple sizes = as_tuple(ndim, shape)
    cdef Sealed numbers = NUMBERS_BY_SHAPE.get(sizes)
    if numbers is None:
        numbers = sealed(np.arange(cnp.PyArray_SIZE(cells), dtype=np.int64).reshape(sizes))
        if len(NUMBERS_BY_SHAPE) >= MAX_SHARED_SHAPES:
            NUMBERS_BY_SHAPE.clear()
        if cnp.PyArray_SIZE(cells) <= MAX_SHARED_NUMBERS:
            NUMBERS_BY_SHAPE[sizes] = numbers
    return fill_column(column, new_store(sealed(cells), numbers, False), numbers, sizes, False)


cpdef object view_column(column, cnp.ndarray slots, bint covers_more):
    """Other slots over the same cells."""
    check_column(column)
    covers_more = covers_more or field(column, COVERS_MORE) is True
    shape = as_tuple(cnp.PyArray_NDIM(slots), <int64_t*>cnp.PyArray_DIMS(slots))
    return fill_column(blank_like(column), field(column, STORE), sealed(slots), shape, covers_more)


cpdef object view_cell(column, int64_t number):
    """For `build_rows`: the value in one slot, which later writes are to reach."""
    check_column(column)
    store = field(column, STORE)
    if slot(store, VIEWERS)[0] == NULL:
        fill(store, VIEWERS, Viewers.__new__(Viewers))
    cdef cnp.ndarray cells = cells_of(store)
    if not 0 <= number < cnp.PyArray_SIZE(cells):
        raise IndexError("a slot is out of range")
    value = <object>(<PyObject**>cnp.PyArray_DATA(cells))[number]
    return new_cell_view(field(store, VIEWERS), number, value)


cdef Viewers viewers_of(column):
    """None if no row shows one of its cells."""
    cdef PyObject* viewers = slot(field(column, STORE), VIEWERS)[0]
    return None if viewers == NULL or (<Viewers>viewers).by_slot.empty() else <Viewers>viewers


cdef object showing_less(column):
    store, slots, shape = field(column, STORE), field(column, SLOTS), field(column, SHAPE)
    return fill_column(blank_like(column), store, slots, shape, True)


cdef bint is_freely_writable(column) except -1:
    """False if a write needs the checks of `_leaves/labels.py`."""
    if field(column, COVERS_MORE) is True or is_entangled(column):
        return False
    store = field(column, STORE)
    if slot(store, PINS)[0] != NULL and field(store, PINS):
        return False
    return field(store, PROCESS) is this_process


def read_cells(column, cnp.ndarray slots not None):
    check_column(column)
    return cells_of(field(column, STORE))[slots.ravel()].reshape((<object>slots).shape)


cdef cnp.ndarray writable_cells(column):
    store = field(column, STORE)
    while field(store, IS_LENT) is True:
        lent = field(store, CELLS)
        own = sealed(cnp.PyArray_NewCopy(cells_of(store), cnp.NPY_CORDER))
        if field(store, CELLS) is lent:  # numpy lets other threads run while it allocates
            fill(store, CELLS, own)
            fill(store, IS_LENT, False)
    return cells_of(store)


def write_cells(column, cnp.ndarray slots not None, cnp.ndarray values not None):
    """`slots` must be in range, and have the shape of `values`."""
    check_column(column)
    cdef cnp.ndarray places = np.ascontiguousarray(slots, np.int64)
    cdef cnp.ndarray sources = np.array(values, object, order="C")
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(places)
    if count != cnp.PyArray_SIZE(sources):
        raise ValueError("expected one value per slot")
    cdef cnp.ndarray cells = writable_cells(column)
    cdef int64_t* at = <int64_t*>cnp.PyArray_DATA(places)
    cdef PyObject** old = <PyObject**>cnp.PyArray_DATA(cells)
    cdef PyObject** new = <PyObject**>cnp.PyArray_DATA(sources)
    for i in range(count):
        if not 0 <= at[i] < cnp.PyArray_SIZE(cells):
            raise IndexError("a slot is out of range")
    # Swapped, so that no old value is freed, which may run Python code, before all are written.
    for i in range(count):
        old[at[i]], new[i] = new[i], old[at[i]]
    cdef Viewers viewers = viewers_of(column)
    for i in range(0 if viewers is None else count):
        viewers.show(at[i], <object>old[at[i]])


cpdef object copy_column(column):
    """In constant time unless it is a view: both sides copy the cells at their first write."""
    check_column(column)
    store, slots = field(column, STORE), field(column, SLOTS)
    if slots is not field(store, NUMBERS):
        return take_over(blank_like(column), read_cells(column, slots_of(column)))
    fill(store, IS_LENT, True)
    lent = new_store(field(store, CELLS), slots, True)
    return fill_column(blank_like(column), lent, slots, field(column, SHAPE), False)


cpdef bint is_entangled(column) except -1:
    """Whether a tree that shares some of this one's tensors still has its Column."""
    check_column(column)
    store = field(column, STORE)
    cdef PyObject* source = slot(store, SOURCE)[0]
    while source != <PyObject*>None:
        if Py_REFCNT(source) > 1:
            return True
        source = slot(<object>source, SOURCE)[0]
    return False
