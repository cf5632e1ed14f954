"""A kernel of your own over a tree: replace NaNs by zero, and count them."""

from libc.math cimport isnan

from treetensor_cy.leaf cimport FLOAT32, Leaf, read_leaf


def scrub(tree):
    cdef Leaf leaf
    cdef float* values
    cdef long long i, replaced = 0
    for tensor in tree.floats().leaves():
        read_leaf(tensor, &leaf, writable=True)
        if leaf.dtype != FLOAT32 or not leaf.dense:
            raise TypeError("scrub needs contiguous float32 leaves")
        values = <float*>leaf.data
        for i in range(leaf.numel):
            if isnan(values[i]):
                values[i] = 0
                replaced += 1
    return replaced
