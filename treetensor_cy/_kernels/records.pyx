"""Between a tree's leaves and records: rows whose fields lie side by side, in one block each."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.exc cimport PyErr_Clear
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.cells cimport owning
from treetensor_cy._kernels.copying cimport copy_bytes, prefetch_all
from treetensor_cy._kernels.descriptor cimport UINT8, UNKNOWN
from treetensor_cy._kernels.hazards cimport loses_nothing
from treetensor_cy._kernels.leaf cimport (
    describe_data,
    describe_on_device,
    dtype_of,
    read_array,
    same_shape,
)
from treetensor_cy._kernels.making cimport new_array, new_tensor
from treetensor_cy._kernels.torch_state cimport Mode, read_mode
from treetensor_cy._walk.match cimport new_matcher

import numpy as np

from treetensor_cy._walk import errors


cdef extern from "Python.h":
    const char* utf8_of "PyUnicode_AsUTF8AndSize"(PyObject*, Py_ssize_t*) noexcept
    bint is_bytes "PyBytes_CheckExact"(PyObject*) noexcept

cnp.import_array()

cdef enum:
    # Rows are read in blocks: the next one's records arrive while this one's fields are copied.
    BLOCK = 16
    MAX_PREFETCHED_RECORD = 1024

MAX_RANK = MAX_DIMS - 2  # of a field, which leaves room for windows of rows


def can_store(dtype):
    return dtype_of(dtype) != UNKNOWN


cdef inline const char* bytes_of(PyObject* item, Py_ssize_t* size) noexcept:
    """Of a string or bytes. NULL, with an error set, for a string that UTF-8 cannot hold."""
    if is_bytes(item):
        size[0] = PyBytes_GET_SIZE(<object>item)
        return PyBytes_AS_STRING(<object>item)
    return utf8_of(item, size)


cdef bint items_fit(list items, Field* field, type wanted) except -1:
    cdef Py_ssize_t size = 0
    for item in items:
        if item is None:
            continue
        if type(item) is not wanted:
            return False
        if bytes_of(<PyObject*>item, &size) == NULL:
            PyErr_Clear()
            return False
        if size > field.size:
            return False
    return True


cdef inline bint has_shape_of(Leaf* leaf, Field* field, bint is_batch) noexcept:
    if leaf.ndim != field.ndim + is_batch:
        return False
    return field.ndim == 0 or same_shape(leaf.shape + is_batch, field.shape, field.ndim)


cdef inline void put_item(char* record, Field* field, PyObject* item) noexcept:
    cdef Py_ssize_t size = 0
    cdef int32_t length = -1
    if item != <PyObject*>None:
        data = bytes_of(item, &size)
        memcpy(record + field.offset, data, size)
        length = size // field.unit
    memset(record + field.offset + size, 0, field.size - size)
    memcpy(record + field.length_offset, &length, sizeof(length))


@cython.final
cdef class Codec:
    """For the `Field`s of `_storage/buffer/fields.py`, in the order of the structure's leaves."""

    def __init__(self, Structure structure not None, list specs not None, size, family, column):
        cdef Field field
        self.structure, self.specs, self.size = structure, specs, size
        self.family, self.column = family, column
        for spec in specs:
            field.form, field.offset, field.size = spec.form, spec.offset, spec.size
            field.length_offset, field.unit = spec.length_offset, max(1, spec.unit)
            field.dtype, field.ndim = dtype_of(spec.dtype), len(spec.shape)
            for dim, length in enumerate(spec.shape[:MAX_RANK]):
                field.shape[dim] = length
            self.fields.push_back(field)
        self.sources.resize(self.fields.size())

    cdef list match(self, row, bint is_batch):
        """The value for each field, as `plan` wants them; None if the keys differ."""
        cdef size_t i
        cdef list values
        try:
            values = new_matcher(self.structure, False).match(row)
        except (errors.Mismatch, TypeError):  # the latter for a key that is no string
            return None
        for i in range(self.fields.size()):
            if self.fields[i].form == FIXED and values[i] is not self.specs[i].value:
                return None
            if self.fields[i].form != TEXT and self.fields[i].form != BYTES:
                continue
            if not is_batch:
                values[i] = [values[i]]
            elif type(values[i]) is list or type(values[i]) is self.column:
                values[i] = list(values[i])
            else:
                return None
        return values

    cdef int64_t plan(self, list values, bint is_batch) except -2:
        """The number of rows, if the values need only copies and safe casts; else -1."""
        cdef Mode mode
        cdef Field* field
        cdef Source* source
        cdef Leaf* leaf
        cdef size_t i
        cdef int64_t count = -1, rows
        if not read_mode(&mode):
            return -1
        mode.grad = False
        for i in range(self.fields.size()):
            field, source = &self.fields[i], &self.sources[i]
            leaf, source.is_given = &source.leaf, field.form != FIXED
            if field.form == FIXED:
                continue
            if field.form == DENSE:
                if not describe_data(values[i], leaf, &mode):
                    return -1
                if not has_shape_of(leaf, field, is_batch):
                    return -1
                if not (leaf.dense or is_batch and leaf.dense_rows):
                    return -1
                if not loses_nothing(leaf, field.dtype):
                    return -1
                rows, source.step = leaf.shape[0] if is_batch else 1, 0
                if rows > 1:
                    source.step = leaf.strides[0] * leaf.stride_unit
            elif field.form != ENCODED and items_fit(
                values[i], field, str if field.form == TEXT else bytes
            ):
                rows, source.items = len(values[i]), <PyObject*>values[i]
            else:
                return -1
            if count not in (-1, rows):
                return -1
            count = rows
        self.first_byte, self.stop_byte = 0, self.size
        return count

    cdef int plan_encoded(self, list values, int64_t count) except -1:
        """For what `Field.encode` gives, with arrays of bytes for tensors. None leaves a field."""
        cdef Field* field
        cdef Source* source
        cdef size_t i
        self.first_byte, self.stop_byte = self.size, 0
        for i in range(self.fields.size()):
            field, source, value = &self.fields[i], &self.sources[i], (<object>values)[i]
            source.is_given = value is not None and (field.form != DENSE or field.size > 0)
            if not source.is_given:
                continue
            if field.form == DENSE:
                is_sound = read_array(value, &source.leaf) and source.leaf.dense
                is_sound = is_sound and value.nbytes in (field.size, count * field.size)
                source.leaf.dtype = field.dtype
                source.step = field.size if value.nbytes > field.size else 0
            else:
                is_sound = len(value) in (1, count) and items_fit(value, field, bytes)
                source.items = <PyObject*>value
                self.first_byte = min(self.first_byte, field.length_offset)
                self.stop_byte = max(self.stop_byte, field.length_offset + <int64_t>sizeof(int32_t))
            if not is_sound:
                raise ValueError("an encoded value does not fit its field")
            self.first_byte = min(self.first_byte, field.offset)
            self.stop_byte = max(self.stop_byte, field.offset + field.size)
        self.first_byte = min(self.first_byte, self.stop_byte)
        return 0

    cdef void put(self, char* record, int64_t row) noexcept:
        cdef Field* field = self.fields.data()
        cdef Source* source = self.sources.data()
        cdef char* data
        for _ in range(self.fields.size()):
            if not source.is_given:
                pass
            elif field.form != DENSE:
                number = row if PyList_GET_SIZE(<object>source.items) > 1 else 0
                put_item(record, field, PyList_GET_ITEM(<object>source.items, number))
            elif source.leaf.dtype == field.dtype:
                copy_bytes(record + field.offset, source.leaf.data + row * source.step, field.size)
            else:
                data, count = source.leaf.data + row * source.step, field.size // field.unit
                loops.cast(record + field.offset, field.dtype, data, source.leaf.dtype, count)
            field += 1
            source += 1

    def pack(self, row, bint is_batch):
        """New records, as an array of bytes; None if the values need converting."""
        values = self.match(row, is_batch)
        count = -1 if values is None else self.plan(values, is_batch)
        if count < 0:
            return None
        records = np.zeros((count, self.size), np.uint8)
        return put_all(self, records) if self.plan(values, is_batch) == count else None

    def match_beside(self, store, row, bint is_batch):
        """Each field's value, if all are ready tensors on the device of `store`; else None."""
        cdef Mode mode
        cdef Leaf place, leaf
        cdef Field* field
        cdef size_t i
        cdef int64_t count = -1
        cdef list values = self.match(row, is_batch)
        if values is None or not read_mode(&mode) or not describe_on_device(store, &place, &mode):
            return None
        mode.grad = False
        for i in range(self.fields.size()):
            field = &self.fields[i]
            if field.form == FIXED:
                continue
            if field.form != DENSE or not describe_on_device(values[i], &leaf, &mode):
                return None
            if leaf.device != place.device or leaf.dtype != field.dtype or not leaf.dense:
                return None
            if not has_shape_of(&leaf, field, is_batch):
                return None
            if is_batch and count not in (-1, leaf.shape[0]):
                return None
            count = leaf.shape[0] if is_batch else 1
        return values

    def layout_at(self, list positions not None):
        """Of these dense fields, as `staging.layout_of` has it."""
        cdef list layout = []
        cdef Field* field
        for position in positions:
            field = &self.fields.at(position)
            layout += [<int>field.dtype, field.ndim, *self.specs[position].shape]
        return layout

    def pack_encoded(self, list values not None, int64_t count):
        records = np.zeros((count, self.size), np.uint8)
        self.plan_encoded(values, count)
        return put_all(self, records)

    def unpack_all_but_dense(self, cnp.ndarray records not None, tuple shape not None):
        """The leaves of these records, with None for the dense ones."""
        cdef vector[int64_t] sizes = shape
        cdef vector[char*] places
        cdef int64_t row
        cdef Reading reading = self.start_reading(sizes.size(), sizes.data(), False)
        if not records.flags.c_contiguous or records.nbytes != reading.count * self.size:
            raise ValueError("expected one record for each row")
        for row in range(reading.count):
            places.push_back(cnp.PyArray_BYTES(records) + row * self.size)
        reading.copy(places.data())
        return reading.finish()

    cdef Reading start_reading(self, int ndim, int64_t* shape, bint with_dense):
        """Makes room for rows in this arrangement."""
        cdef Reading reading = Reading.__new__(Reading)
        cdef int64_t sizes[2 * MAX_DIMS]
        cdef Field* field
        cdef size_t i
        cdef int dim
        if ndim > MAX_DIMS:
            raise IndexError(f"an index of slots can have at most {MAX_DIMS} dimensions")
        reading.codec, reading.ndim, reading.count, reading.leaves = self, ndim, 1, []
        for dim in range(ndim):
            reading.shape[dim] = shape[dim]
            reading.count *= shape[dim]
        reading.outputs.resize(self.fields.size())
        for i in range(self.fields.size()):
            field, leaf = &self.fields[i], None
            if field.form == DENSE and with_dense:
                for dim in range(ndim + field.ndim):
                    sizes[dim] = shape[dim] if dim < ndim else field.shape[dim - ndim]
                leaf = new_tensor(field.dtype, ndim + field.ndim, sizes, &reading.outputs[i])
            elif field.form != DENSE and field.form != FIXED:
                sizes[0], sizes[1] = reading.count, sizeof(int32_t) + field.size
                leaf = new_array(UINT8, 2, sizes, &reading.outputs[i])
            reading.leaves.append(leaf)
        return reading


cdef object put_all(Codec codec, cnp.ndarray records):
    cdef int64_t row
    for row in range(cnp.PyArray_DIM(records, 0)):
        codec.put(cnp.PyArray_BYTES(records) + row * codec.size, row)
    return records


cdef inline void copy_field(
    char* out, char** records, int64_t start, int64_t stop, int64_t offset, int64_t size
) noexcept:
    cdef int64_t row
    for row in range(start, stop):
        copy_bytes(out + row * size, records[row] + offset, size)


cdef void copy_items(char* out, char** records, int64_t start, int64_t stop, Field* field) noexcept:
    """Each as its number of bytes, then those. They become objects once the lock is released."""
    cdef int64_t row
    cdef int32_t size
    for row in range(start, stop):
        memcpy(&size, records[row] + field.length_offset, sizeof(size))
        size = -1 if size < 0 else min(size * field.unit, field.size)
        place = out + row * (sizeof(size) + field.size)
        memcpy(place, &size, sizeof(size))
        memcpy(place + sizeof(size), records[row] + field.offset, max(0, size))


cdef object item_at(char* place, Form form):
    cdef int32_t size
    memcpy(&size, place, sizeof(size))
    if size < 0:
        return None
    if form == TEXT:
        return PyUnicode_DecodeUTF8(place + sizeof(size), size, NULL)
    return PyBytes_FromStringAndSize(place + sizeof(size), size)


@cython.final
@cython.freelist(2)
cdef class Reading:
    cdef void copy(self, char** records) noexcept:
        """From one record for each row."""
        cdef int64_t start = -BLOCK, stop, row, size = self.codec.size
        cdef Field* field
        cdef size_t i
        while start < self.count:
            stop = min(start + BLOCK, self.count)
            for row in range(stop, min(stop + BLOCK, self.count)):
                prefetch_all(records[row], min(size, <int64_t>MAX_PREFETCHED_RECORD))
            for i in range(self.outputs.size() if start >= 0 else 0):
                field, out = &self.codec.fields[i], self.outputs[i]
                if out == NULL or (field.form == DENSE and field.size == 0):
                    continue
                # The constant sizes give scalar fields, the commonest, a loop without a branch.
                if field.form != DENSE:
                    copy_items(out, records, start, stop, field)
                elif field.size == 4:
                    copy_field(out, records, start, stop, field.offset, 4)
                elif field.size == 1:
                    copy_field(out, records, start, stop, field.offset, 1)
                else:
                    copy_field(out, records, start, stop, field.offset, field.size)
            start += BLOCK

    cdef list finish(self):
        cdef Field* field
        cdef size_t i
        cdef int64_t row, step
        cdef int dim
        for i in range(self.outputs.size()):
            field = &self.codec.fields[i]
            if field.form == FIXED:
                self.leaves[i] = self.codec.specs[i].value
            if field.form == DENSE or field.form == FIXED:
                continue
            step = sizeof(int32_t) + field.size
            items = [item_at(self.outputs[i] + row * step, field.form) for row in range(self.count)]
            if field.form == ENCODED:
                shape = tuple([self.shape[dim] for dim in range(self.ndim)])
                self.leaves[i] = self.codec.specs[i].decode(items, shape)
            elif self.ndim == 0:
                self.leaves[i] = items[0]
            else:
                cells, column = np.fromiter(items, object, self.count), self.codec.column
                self.leaves[i] = owning(object.__new__(column), cells, self.ndim, self.shape)
        return self.leaves

    cdef object tree(self):
        return self.codec.structure.build_node(0, self.finish(), self.codec.family)
