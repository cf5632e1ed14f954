from treetensor_cy._kernels.torch_state cimport Mode
from treetensor_cy._walk.call cimport Call
from treetensor_cy._walk.small cimport SmallCall


cdef class Kernel:
    # Settles the positions of a call that it can, and leaves the others pending for torch.
    # It raises for a leaf only what torch raises. It runs only while nothing watches torch's calls.
    cdef bint reads_packs   # packed operands may stay closed
    cdef bint has_shortcut, takes_small_calls, moves_small_columns

    # The whole result for packed operands, found without binding the call; or None.
    cdef object shortcut(self, target, family, tuple args, dict kwargs, Mode* mode)
    # False leaves the whole call to `run`. A write, join or split is done whole, or declined.
    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1
    cdef int run(self, Call call, family, Mode* mode) except -1


cdef bint has_plain_keywords(Call call) except -1
