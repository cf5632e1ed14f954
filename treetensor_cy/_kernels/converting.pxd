cdef object to_tensors(data, family, to_leaf, add_inner_dims)
