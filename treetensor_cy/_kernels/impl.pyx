"""Finding a tensor's fields in memory, without linking against torch.

DLPack describes negated, conjugated and other special tensors as if they were plain, and
asking `is_neg()` costs more than torch's own `stack` spends on an input. A tensor's dispatch
keys tell all of that in one word, and its shape lies next to them. Nothing about the layout is
assumed: each field is searched for in tensors with known values, then checked on others.
The words are only ever read.
"""

import sys

import torch


# The searches stop at their first match, well inside the objects; this only bounds a miss.
cdef size_t MAX_WORDS = 25
cdef size_t MAX_STORAGE_WORDS = 6


cdef int64_t keys_of(tensor) except? 0:
    return <int64_t><unsigned long long>torch._C._dispatch_keys(tensor).raw_repr()


cdef size_t search(int64_t* words, size_t limit, int64_t value) except? 0:
    cdef size_t word
    for word in range(limit):
        if words[word] == value:
            return word
    raise LookupError(value)


cdef object blank(dtype=torch.float32):
    return torch.empty(4096, dtype=dtype, device="cpu")


cdef int search_all(Fields* fields) except -1:
    probe = blank().as_strided((17, 5, 7), (210, 41, 6), 13).detach()
    cdef int64_t* words = impl_of(<PyObject*>probe)
    if <size_t>words != probe._cdata:
        raise LookupError("_cdata")
    storage = probe.untyped_storage()
    fields.normal_keys = keys_of(probe)
    fields.keys = search(words, MAX_WORDS, fields.normal_keys)
    fields.storage = search(words, fields.keys, storage._cdata)
    fields.data = search(<int64_t*>words[fields.storage], MAX_STORAGE_WORDS, storage.data_ptr())
    fields.sizes = search(words, fields.keys, 17)
    fields.ndim = fields.sizes - 1
    fields.strides = search(words, fields.keys, 210)
    fields.offset = search(words, fields.keys, 13)
    fields.dtype = search(words, fields.keys, probe.numel()) + 1
    fields.max_ndim = fields.strides - fields.sizes

    plain = blank()
    words = impl_of(<PyObject*>plain)
    unset = [word for word in range(fields.ndim) if words[word] == 0]
    plain.requires_grad_()
    (fields.autograd,) = [word for word in unset if words[word] != 0]

    lazy = [torch._lazy_clone(blank()), torch._lazy_clone(blank()), plain]
    storages = [<size_t>impl_of(<PyObject*>tensor)[fields.storage] for tensor in lazy]
    ((fields.deleter, fields.lazy_deleter),) = [
        (word, values[0])
        for word in (fields.data + 1, fields.data + 2)
        for values in [[(<int64_t*><size_t>address)[<size_t>word] for address in storages]]
        if values[0] == values[1] != values[2]
    ]

    # The data pointer ends with its device: a type, and an index that is -1 for these two.
    nowhere = torch.empty(1, device="meta")
    places = [<size_t>impl_of(<PyObject*>tensor)[fields.storage] for tensor in (plain, nowhere)]
    codes = [(<int64_t*><size_t>address)[fields.data + 3] & 0xFFFF for address in places]
    fields.device = fields.data + 3 if codes == [0xFF00, 0xFF0E] else 0
    return 0


cdef bint agrees(Fields* fields, tensor) except -1:
    cdef int64_t* words = impl_of(<PyObject*>tensor)
    storage = tensor.untyped_storage()
    if words[fields.keys] != keys_of(tensor) or words[fields.storage] != storage._cdata:
        return False
    return (
        (<int64_t*>words[fields.storage])[fields.data] == storage.data_ptr()
        and words[fields.ndim] == tensor.ndim
        and words[fields.offset] == tensor.storage_offset()
        and [words[fields.sizes + dim] for dim in range(<size_t>tensor.ndim)] == list(tensor.shape)
        and [words[fields.strides + d] for d in range(<size_t>tensor.ndim)] == list(tensor.stride())
    )


cdef bint find_fields(Fields* fields) except -1:
    """False if this torch lays its tensors out in a way that the search does not understand."""
    if sizeof(void*) != sizeof(int64_t) or sys.byteorder != "little":
        return False
    try:
        search_all(fields)
    except (LookupError, ValueError):
        return False
    if not 0 < fields.max_ndim <= 8:
        return False
    with torch.inference_mode():
        frozen = blank()
    fields.inference_keys = keys_of(frozen)
    deepest = blank(torch.int16)[3 : 3 + 2 ** int(fields.max_ndim)].view([2] * fields.max_ndim)
    negated = torch._neg_view(blank())
    if keys_of(negated) == fields.normal_keys:
        return False
    for tensor in (frozen, negated, deepest.transpose(0, -1), blank(torch.float64)[9]):
        if not agrees(fields, tensor):
            return False
    return True
