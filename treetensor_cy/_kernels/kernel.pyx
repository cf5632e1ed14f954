"""What every kernel is."""

# These mean the same for a buffer of many leaves as for each leaf.
cdef frozenset PLAIN_KEYWORDS = frozenset(
    "input other alpha value min max exponent weight end tensor1 tensor2 condition mask "
    "rounding_mode decimals nan posinf neginf rtol atol equal_nan eps approximate "
    "negative_slope min_val max_val beta threshold lambd inplace".split()
)


cdef class Kernel:
    cdef object shortcut(self, target, family, tuple args, dict kwargs, Mode* mode):
        return None

    cdef bint run_small(self, SmallCall* call, Mode* mode) except -1:
        return False

    cdef int run(self, Call call, family, Mode* mode) except -1:
        raise NotImplementedError


cdef bint has_plain_keywords(Call call) except -1:
    return call.keywords is None or PLAIN_KEYWORDS.issuperset(call.keywords)
