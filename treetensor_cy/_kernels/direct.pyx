"""Elementwise calls on small leaves without a call to torch: a new tensor, and one loop over it.

This file has torch's rules for arguments, broadcasting and dtypes. What it does not recognise, and
whatever torch would refuse, stays pending.
"""

cimport cython
from libc.string cimport memmove

from treetensor_cy._kernels cimport loops
from treetensor_cy._kernels.copying cimport is_readable, read_all
from treetensor_cy._kernels.descriptor cimport (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FROM_NUMBER,
    INT32,
    MAX_DIMS,
    UNKNOWN,
)
from treetensor_cy._kernels.hazards cimport are_apart, find_shared
from treetensor_cy._kernels.leaf cimport (
    bump_version,
    can_write,
    default_float,
    describe,
    dtype_of,
    itemsize_of,
    read_number,
    same_shape,
    torch_dtype_of,
)
from treetensor_cy._kernels.making cimport new_strided_tensor
from treetensor_cy._kernels.loops cimport Stream
from treetensor_cy._walk.flat cimport settle

import operator

import torch

from treetensor_cy._kernels.torch_state import plain_torch


cdef enum:
    # Up to here torch uses one thread too, and its fixed cost still shows.
    MAX_NUMEL = 32768

# One for each input, and one for steps between. No Python code runs while they are in use.
cdef double SCRATCH[5][MAX_NUMEL]
# Each call in place hands the memory of its plan on to the next.
cdef vector[Task] spare_tasks
cdef size_t MAX_SPARE_TASKS = 256
ctypedef Leaf* LeafPointer
cdef vector[LeafPointer] memory
cdef DType PROMOTED[16][16]
cdef tuple TAKES_A_NUMBER_FIRST = (operator.add, operator.sub, operator.mul)

# name: (form, ufunc, the arguments that become the inputs, numbers to add, keywords in order)
LOOPS = {
    "add": (UFUNC, loops.ADD, (0, 1)),
    "sub": (UFUNC, loops.SUBTRACT, (0, 1)),
    "mul": (UFUNC, loops.MULTIPLY, (0, 1)),
    "div": (UFUNC, loops.DIVIDE, (0, 1)),
    "bitwise_and": (UFUNC, loops.AND, (0, 1)),
    "bitwise_or": (UFUNC, loops.OR, (0, 1)),
    "bitwise_xor": (UFUNC, loops.XOR, (0, 1)),
    "eq": (UFUNC, loops.EQUAL, (0, 1)),
    "ne": (UFUNC, loops.NOT_EQUAL, (0, 1)),
    "lt": (UFUNC, loops.LESS, (0, 1)),
    "le": (UFUNC, loops.LESS_EQUAL, (0, 1)),
    "gt": (UFUNC, loops.GREATER, (0, 1)),
    "ge": (UFUNC, loops.GREATER_EQUAL, (0, 1)),
    "abs": (UFUNC, loops.ABSOLUTE, (0,)),
    "neg": (UFUNC, loops.NEGATIVE, (0,)),
    "bitwise_not": (UFUNC, loops.INVERT, (0,)),
    "square": (UFUNC, loops.MULTIPLY, (0, 0)),
    "clamp": (CLAMP, 0, (0, 1, 2), (), ("min", "max")),
    "clip": (CLAMP, 0, (0, 1, 2), (), ("min", "max")),
    "clamp_min": (CLAMP, 0, (0, 1, 2), (None,)),
    "clamp_max": (CLAMP, 0, (0, 2, 1), (None,)),
    "relu": (CLAMP, 0, (0, 1, 2), (0, None)),
    "maximum": (EXTREME, 0, (0, 1)),
    "minimum": (EXTREME, 0, (0, 1)),
    "where": (SELECT, 0, (0, 1, 2)),
    "masked_fill": (SELECT, 0, (1, 2, 0)),
    "cast": (COPY, 0, (0, 0)),
    "copy": (COPY, 0, (0, 1)),
    "fill": (COPY, 0, (0, 1)),
    "zero": (COPY, 0, (0, 1), (False,)),
    "zeros_like": (COPY, 0, (0, 1), (False,)),
    "ones_like": (COPY, 0, (0, 1), (True,)),
}


cdef bint torch_fuses_lerp() except -1:
    """Whether its kernel rounds once. That depends on the processor, and on how it was built."""
    cdef float narrow[3][67]
    cdef int i
    for i in range(67):  # vectors of any width, and a rest
        narrow[0][i], narrow[1][i] = 1.0 / (i + 3), i / 7.0
    loops.lerp(<char*>narrow[2], <char*>narrow[0], <char*>narrow[1], 0.3, 67, FLOAT32)
    with plain_torch():
        start, end, ours = torch.tensor(narrow, dtype=torch.float32, device="cpu")
        return ours.equal(start.lerp(end, 0.3))


if torch_fuses_lerp():
    LOOPS["lerp"] = (LERP, 0, (0, 1, 2))


cdef int fill_promotions() except -1:
    cdef int a, b
    for a in range(1, FLOAT64 + 1):
        for b in range(1, FLOAT64 + 1):
            if loops.has_loops(<DType>a) and loops.has_loops(<DType>b):
                pair = torch_dtype_of(<DType>a), torch_dtype_of(<DType>b)
                PROMOTED[a][b] = dtype_of(torch.promote_types(*pair))
    return 0


fill_promotions()


cdef inline int category(DType dtype) noexcept:
    return 0 if dtype == UNKNOWN else 1 if dtype == BOOL else 2 if dtype < FLOAT16 else 3


cdef DType result_type(Leaf* inputs, int first, int stop) except? UNKNOWN:
    """Tensors with dimensions outrank those without, and these numbers, within one category."""
    cdef DType by_rank[3]
    cdef DType dtype, result = UNKNOWN
    cdef int k, rank
    by_rank[0] = by_rank[1] = by_rank[2] = UNKNOWN
    for k in range(first, stop):
        dtype = inputs[k].dtype
        if inputs[k].data == NULL:
            continue
        if not loops.has_loops(dtype):
            return UNKNOWN
        rank = 2 if inputs[k].origin == FROM_NUMBER else inputs[k].ndim == 0
        by_rank[rank] = PROMOTED[<int>by_rank[rank]][<int>dtype] if by_rank[rank] else dtype
    for rank in range(3):
        if category(by_rank[rank]) > category(result):
            result = default_float() if rank == 2 and by_rank[2] == FLOAT64 else by_rank[rank]
    return result


cdef inline int types_of(Task* task, int arity) noexcept:
    """All that the choice of dtypes depends on, and that may differ between positions."""
    cdef int types = 1 + task.lead, k
    for k in range(arity):
        types = types << 5 | <int>task.inputs[k].dtype << 1
        types |= task.inputs[k].data != NULL and task.inputs[k].ndim == 0
    return types


cdef inline int64_t size_at(Leaf* leaf, bint is_leading, int dim, int ndim) noexcept:
    """Its length along a dimension of a result that has `ndim`."""
    cdef int own = dim if is_leading else dim - (ndim - leaf.ndim)
    return leaf.shape[own] if 0 <= own < leaf.ndim else 1


cdef int64_t repeats_within(Leaf* leaf, bint is_leading, Leaf* lead) noexcept:
    """How often each element repeats in a row; 0 unless it spans one run of the lead's dims."""
    cdef int64_t inner = 1, covered = 1, size
    cdef int dim
    if leaf.ndim > lead.ndim:
        return 0
    for dim in range(lead.ndim - 1, -1, -1):
        size = size_at(leaf, is_leading, dim, lead.ndim)
        if size == lead.shape[dim]:
            covered *= size
        elif size != 1 or 1 < covered < leaf.numel:
            return 0
        elif covered == 1:
            inner *= lead.shape[dim]
    return inner


cdef bint is_row_major(Leaf* leaf) noexcept:
    """Whether torch would give a result of this input row-major strides, gaps or not."""
    cdef int dim
    for dim in range(0 if leaf.dense else leaf.ndim):
        if leaf.shape[dim] == 1 or leaf.strides[dim] <= 0:
            return False
        if dim > 0 and leaf.strides[dim - 1] < leaf.strides[dim] * leaf.shape[dim]:
            return False
    return is_readable(leaf)


cdef bint is_permuted_block(Leaf* leaf) noexcept:
    """Whether its elements fill one block of memory, in another order than row-major."""
    cdef int64_t expected = 1
    cdef int dim
    for _ in range(leaf.ndim):
        for dim in range(leaf.ndim):
            if leaf.strides[dim] == expected and leaf.shape[dim] > 1:
                expected *= leaf.shape[dim]
                break
        else:
            return False
    return True


cdef inline bint has_strides_of(Leaf* leaf, Leaf* lead) noexcept:
    return not leaf.dense and same_shape(leaf.strides, lead.strides, lead.ndim)


cdef bint find_layout(Job* job, Task* task, int arity) noexcept:
    cdef Leaf* lead = &task.inputs[task.lead]
    cdef Leaf* leaf
    cdef int k
    if lead.ndim > MAX_DIMS:
        return False
    task.is_flat = not lead.dense and is_permuted_block(lead)
    for k in range(arity):
        leaf = &task.inputs[k]
        if leaf.data == NULL or leaf.ndim == 0:
            continue
        if leaf.ndim == lead.ndim and same_shape(leaf.shape, lead.shape, lead.ndim):
            if task.is_flat and not has_strides_of(leaf, lead):
                return False
        elif task.is_flat or repeats_within(leaf, job.arguments[k].is_leading, lead) == 0:
            return False
        if not task.is_flat and not is_row_major(leaf):
            return False
    return task.is_flat or lead.dense or not job.in_place


cdef Stream stream_of(Job* job, Task* task, int k, DType dtype, bint needs_all) noexcept:
    """An input as `dtype`, with an element for each of the result's, or else one for all."""
    cdef Leaf* leaf = &task.inputs[k]
    cdef Leaf* lead = &task.inputs[task.lead]
    cdef int itemsize = itemsize_of(dtype)
    cdef int64_t inner
    cdef bint is_repeated = leaf.numel < lead.numel and (needs_all or leaf.numel > 1)
    cdef char* own = <char*>SCRATCH[k]
    cdef char* data = leaf.data
    cdef char* place
    if not leaf.dense and not task.is_flat:
        place = <char*>SCRATCH[3] if is_repeated or leaf.dtype != dtype else own
        read_all(place, leaf)
        data = place
    if leaf.dtype != dtype:
        place = <char*>SCRATCH[4] if is_repeated else own
        loops.cast(place, dtype, data, leaf.dtype, leaf.numel)
        data = place
    if not is_repeated:
        return Stream(data, itemsize if leaf.numel == lead.numel else 0)
    inner = repeats_within(leaf, job.arguments[k].is_leading, lead)
    loops.repeat(own, data, lead.numel // (leaf.numel * inner), leaf.numel, inner, itemsize)
    return Stream(own, itemsize)


@cython.final
cdef class Loop:
    """The direct loop of one operation, by its name in `LOOPS`."""

    def __init__(self, str name):
        self.form, self.ufunc, order, *rest = LOOPS[name]
        self.constants, self.keywords = [*rest, (), ()][:2]
        self.name, self.arity, self.order = name, len(order), [*order, 0, 0][:3]
        self.wanted = max(order) + 1 - len(self.constants)
        self.is_largest, self.keeps_dtype = name == "maximum", name == "masked_fill"
        self.is_cast, self.fills = name == "cast", name in ("fill", "masked_fill")
        self.has_no_gradient = name in "eq ne lt le gt ge zeros_like ones_like".split()

    cdef bint number_arguments(self, FlatCall* call, int* numbers) except -1:
        """For each parameter, which of the call's values it is, or -1. False for other calls."""
        cdef int positional = call.positional, at, number
        for at in range(3):
            numbers[at] = at if at < positional else -1
        if self.is_cast:  # its arguments have been read
            return True
        for number in range(positional, call.count):
            keyword = <object>call.arguments[number].name
            if self.name == "relu" and keyword == "inplace":
                continue
            at = self.keywords.index(keyword) + 1 if keyword in self.keywords else -1
            if at < positional:
                return False
            numbers[at] = number
        return positional == self.wanted or (self.keywords and 0 < positional < self.wanted)

    cdef bint read_arguments(self, FlatCall* call, Job* job, Mode* mode) except -1:
        cdef int numbers[3]
        cdef Input* argument
        cdef int k, at, number
        if not self.number_arguments(call, numbers):
            return False
        job.last_types = 0
        for k in range(self.arity):
            argument, at = &job.arguments[k], self.order[k]
            number = numbers[at]
            if at >= self.wanted:
                value = self.constants[at - self.wanted]
            else:
                value = None if number < 0 else <object>call.arguments[number].value
            argument.is_leading = number >= 0 and call.arguments[number].is_leading
            argument.leaves = <PyObject**>NULL if number < 0 else call.arguments[number].leaves
            argument.is_missing = value is None
            if argument.is_missing and (self.form != CLAMP or k == 0):
                return False
            if argument.is_missing or argument.leaves or describe(value, &argument.fixed, mode):
                continue
            if not read_number(value, &argument.fixed) or argument.fixed.origin != FROM_NUMBER:
                return False
            if at == 0 and <object>call.target not in TAKES_A_NUMBER_FIRST:
                return False
        return True

    cdef bint plan(self, size_t position, Job* job, Task* task, Mode* mode) except -1:
        cdef Input* argument
        cdef Leaf* leaf
        cdef int k
        task.lead = -1
        for k in range(self.arity):
            argument, leaf = &job.arguments[k], &task.inputs[k]
            if argument.is_missing:
                leaf.data, leaf.dtype = <char*>NULL, UNKNOWN
                continue
            if argument.leaves == NULL:
                leaf[0] = argument.fixed
            elif not describe(<object>argument.leaves[position], leaf, mode):
                return False
            if argument.is_leading and leaf.ndim == 0:  # it promotes as one with dimensions
                return False
            if task.lead < 0 or is_larger(leaf, &task.inputs[task.lead]):
                task.lead = k
        if job.in_place or self.form == COPY or self.keeps_dtype:
            task.lead = 2 if self.keeps_dtype else 0
        task.is_half = job.in_place and self.form == UFUNC and is_half(&task.inputs[0])
        for k in range(self.arity if task.is_half else 0):
            if is_half(&task.inputs[k]):
                task.inputs[k].dtype = FLOAT32
        cdef int types = 0 if self.fills else types_of(task, self.arity)  # a fill must also fit
        if types == 0 or types != job.last_types:
            if not self.choose_dtypes(job, task):
                return False
            job.last_types, job.last_dtype, job.last_result = types, task.dtype, task.result
        task.dtype, task.result = job.last_dtype, job.last_result
        if not find_layout(job, task, self.arity):
            return False
        return job.in_place or not (self.keeps_dtype and task.is_flat)  # torch's is row-major

    cdef bint choose_dtypes(self, Job* job, Task* task) except -1:
        cdef Leaf* inputs = task.inputs
        cdef DType dtype
        cdef int k
        if self.form == COPY or self.keeps_dtype:
            dtype = job.cast_to or inputs[task.lead].dtype
            if not loops.can_cast(inputs[1].dtype, dtype) or (self.fills and inputs[1].ndim > 0):
                return False
        else:
            dtype = result_type(inputs, self.form == SELECT, self.arity)
        if self.form == UFUNC and self.ufunc == loops.DIVIDE and 0 < category(dtype) < 3:
            dtype = default_float()
        if not (loops.has_loops(dtype) or self.form == COPY):
            return False
        for k in range(self.arity):
            # Torch refuses or wraps a number that does not fit, depending on the operation.
            if inputs[k].data == NULL or not (is_number(&inputs[k]) or self.fills and k == 1):
                continue
            if not loops.fits(inputs[k].data, inputs[k].dtype, 1, dtype):
                return False
        task.dtype = dtype
        task.result = BOOL if self.form == UFUNC and self.ufunc >= loops.EQUAL else dtype
        if job.in_place and task.result != inputs[task.lead].dtype:
            return False
        return self.form == COPY or self.accepts(job, inputs, dtype)

    cdef bint accepts(self, Job* job, Leaf* inputs, DType dtype) noexcept:
        """The limits of each form."""
        cdef int k, numbers = 0, tensors = 0
        if self.form == SELECT:
            return inputs[0].dtype == BOOL
        if self.form == LERP:
            if is_number(&inputs[0]) or is_number(&inputs[1]) or not is_fraction(&inputs[2]):
                return False
            return dtype >= FLOAT32 and inputs[0].dtype == inputs[1].dtype == dtype
        if self.form == UFUNC:
            if self.ufunc == loops.SUBTRACT and BOOL in (inputs[0].dtype, inputs[1].dtype):
                return False
            if dtype == BOOL and self.ufunc <= loops.NEGATIVE:
                return False
            return loops.has_ufunc(self.ufunc, dtype)
        for k in range(self.arity):
            if inputs[k].data != NULL:
                if is_number(&inputs[k]) and (self.form == EXTREME or is_nan(&inputs[k])):
                    return False
                numbers += is_number(&inputs[k])
                tensors += not is_number(&inputs[k])
        if dtype < INT32 or inputs[0].dtype == BOOL or numbers + tensors < 2:
            return False
        # Between tensors, `extreme` may find only afterwards that torch has to do it.
        return tensors == 1 or (numbers == 0 and not job.in_place)

    cdef bint compute(self, Job* job, Task* task, char* out) noexcept:
        cdef Stream inputs[3]
        cdef int64_t count = task.inputs[task.lead].numel
        cdef int k, itemsize = itemsize_of(task.result)
        cdef Leaf* source = &task.inputs[1]
        cdef Leaf* bound = source if self.arity < 3 or source.data != NULL else &task.inputs[2]
        cdef bint is_between_numbers = self.form == CLAMP and is_number(bound)
        cdef bint needs_all = not (self.form == UFUNC or self.form == COPY or is_between_numbers)
        if self.form == COPY and source.dtype != task.dtype:
            if source.numel == count and source.dense:
                loops.cast(out, task.dtype, source.data, source.dtype, count)
                return True
        for k in range(self.form == COPY, self.arity - (self.form == LERP)):
            inputs[k].data = NULL
            if task.inputs[k].data != NULL:
                dtype = BOOL if self.form == SELECT and k == 0 else task.dtype
                inputs[k] = stream_of(job, task, k, dtype, needs_all)
        if self.form == UFUNC:
            loops.run_ufunc(self.ufunc, task.dtype, inputs, Stream(out, itemsize), count)
        elif self.form == COPY and inputs[1].step == 0:
            loops.repeat(out, inputs[1].data, 1, 1, count, itemsize)
        elif self.form == COPY:
            memmove(out, inputs[1].data, count * itemsize)
        elif self.form == LERP:
            weight = (<double*>task.inputs[2].data)[0]
            loops.lerp(out, inputs[0].data, inputs[1].data, weight, count, task.dtype)
        elif self.form == SELECT:
            loops.select(out, inputs[0].data, inputs[1].data, inputs[2].data, count, itemsize)
        elif is_between_numbers:
            loops.clamp(out, inputs[0].data, inputs[1].data, inputs[2].data, count, task.dtype)
        else:
            for k in range(1, self.arity):
                if inputs[k].data == NULL:
                    continue
                is_largest = self.is_largest if self.form == EXTREME else k == 1
                left, right = inputs[0].data, inputs[k].data
                if not loops.extreme(out, left, right, count, task.dtype, is_largest):
                    return False
                inputs[0].data = out
        return True

    cdef int run(self, FlatCall* call, Mode* mode, DType cast_to) except -1:
        cdef Job job
        cdef Task task
        cdef Leaf* lead
        cdef char* out
        cdef size_t i
        cdef Mode without_grad = Mode(False, mode.inference)
        job.in_place, job.cast_to = False, cast_to
        mode = &without_grad if self.has_no_gradient else mode
        if not self.read_arguments(call, &job, mode):
            return 0
        for i in range(call.size):
            if not call.pending[i] or not self.plan(i, &job, &task, mode) or not is_small(&task):
                continue
            lead = &task.inputs[task.lead]
            strides = lead.strides if task.is_flat else NULL
            result = new_strided_tensor(task.result, lead.ndim, lead.shape, strides, &out)
            if self.compute(&job, &task, out):
                settle(call, i, result)
        return 0

    cdef bint tasks_are_apart(self, FlatCall* call, vector[Task]& tasks) noexcept:
        """From the leaves as they were described for the plan."""
        cdef size_t i, written = 0
        cdef int k, first = self.arity - 1 if self.keeps_dtype else 0
        memory.clear()
        for i in range(call.size):
            if call.pending[i]:
                memory.push_back(&tasks[i].inputs[first])
                written += 1
        for i in range(call.size):
            for k in range(self.arity if call.pending[i] else 0):
                if k != first and tasks[i].inputs[k].data != NULL:
                    memory.push_back(&tasks[i].inputs[k])
        return are_apart(memory.data(), written, memory.size())

    cdef bint run_in_place(self, FlatCall* call, Mode* mode, Call whole) except -1:
        """If no write can fail, make the small ones and return True. Else do nothing.

        Without the `whole` call, which has the steps for the others, all must be small.
        """
        cdef Job job
        cdef vector[char] shared
        cdef Task* task
        cdef size_t i
        job.in_place, job.cast_to = True, UNKNOWN
        if call.arguments[0].leaves == NULL or not self.read_arguments(call, &job, mode):
            return False
        cdef vector[Task] tasks
        tasks.swap(spare_tasks)
        if tasks.size() < call.size:
            tasks.resize(call.size)
        try:
            for i in range(call.size):
                task = &tasks[i]
                if call.pending[i] and not (
                    self.plan(i, &job, task, mode)
                    and can_write(<object>call.leaves[i], &task.inputs[task.lead])
                    and (whole is not None or is_small(task))
                ):
                    return False
            if not self.tasks_are_apart(call, tasks):
                if whole is None or find_shared(whole, True, shared):
                    return False
            for i in range(call.size):
                task = &tasks[i]
                if call.pending[i] and is_small(task):
                    self.compute(&job, task, task.inputs[task.lead].data)
                    bump_version(<object>call.leaves[i])
                    call.pending[i] = 0
            return True
        finally:
            if tasks.size() <= MAX_SPARE_TASKS:
                tasks.swap(spare_tasks)


cdef inline bint is_small(Task* task) noexcept:
    """Whether a loop takes it."""
    return task.inputs[task.lead].numel <= MAX_NUMEL and not task.is_half


cdef inline bint is_larger(Leaf* left, Leaf* right) noexcept:
    return left.numel > right.numel or (left.numel == right.numel and left.ndim > right.ndim)


cdef inline bint is_half(Leaf* leaf) noexcept:
    return leaf.dtype == FLOAT16 or leaf.dtype == BFLOAT16


cdef inline bint is_number(Leaf* leaf) noexcept:
    return leaf.origin == FROM_NUMBER


cdef inline bint is_fraction(Leaf* leaf) noexcept:
    """Far enough from 0 and 1 to be neither as a float32."""
    return is_number(leaf) and leaf.dtype == FLOAT64 and 1e-30 < (<double*>leaf.data)[0] < 1 - 1e-7


cdef inline bint is_nan(Leaf* number) noexcept:
    return number.dtype == FLOAT64 and (<double*>number.data)[0] != (<double*>number.data)[0]
