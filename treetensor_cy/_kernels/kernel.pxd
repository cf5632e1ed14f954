from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call


cdef class Kernel:
    # Settles the positions of a call that it can, and leaves the others pending for torch.
    # It raises for a leaf only what torch raises. It runs only while nothing watches torch's calls.
    cdef bint reads_packs   # packed operands may stay closed
    cdef bint has_shortcut

    # The whole result, found without binding the call; or None. A write that is done gives True.
    cdef object shortcut(self, target, family, tuple args, dict kwargs, Mode* mode)
    cdef int run(self, Call call, family, Mode* mode) except -1


cdef bint has_plain_keywords(Call call) except -1
