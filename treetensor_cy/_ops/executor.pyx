"""The executor: it binds a call once, and each later step only settles positions.

    bind -> kernel -> prepare -> torch on what is pending -> labels -> build

`prepare` and the last two steps are the Python of the operation's `Procedure`. They are skipped
when they would have nothing to do. `traced.py` has the same order of steps for torch.compile.
"""

cimport cython
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM

from treetensor_cy._kernels.columns cimport (
    keep_columns_along,
    link_constants,
    pass_columns_on,
    pass_small_labels_on,
)
from treetensor_cy._kernels.links cimport build_rows
from treetensor_cy._kernels.pack cimport packed_tree
from treetensor_cy._kernels.torch_state cimport is_on_general_path, read_mode
from treetensor_cy._walk.call cimport bind_call, holds_tree, recycle
from treetensor_cy._walk.flat cimport count_pending, first_pending
from treetensor_cy._walk.node cimport open_node, pack_of
from treetensor_cy._walk.small cimport (
    ANY_LEAF,
    bind_small,
    bound_in_full,
    build_small,
    has_labels,
    is_regular,
    path_in,
    release,
    run_target,
)
from treetensor_cy._walk.tags cimport DICT, TENSOR, TREE, Rules, tag_of

from treetensor_cy._ops.procedure import check_lists_have_rows, first_argument_first
from treetensor_cy._ops.procedures import PROCEDURES
from treetensor_cy._table.operation import Action
from treetensor_cy._table.rules import Along
from treetensor_cy._walk import containers, errors
from treetensor_cy._walk.containers import PerOutput


cdef extern from "Python.h":
    ctypedef struct TypeSlots "PyTypeObject":
        Py_ssize_t tp_vectorcall_offset
        unsigned long tp_flags

    unsigned long Py_TPFLAGS_HAVE_VECTORCALL
    Py_ssize_t PyVectorcall_NARGS(size_t)
    Py_ssize_t PyDict_GET_SIZE(dict)

cdef Rules RULES = containers.TREE_RULES
cdef type per_batch_type = containers.PerBatch
cdef int MAX_DEPTH = errors.MAX_DEPTH
cdef dict NO_KEYWORDS = {}


@cython.final
cdef class Executor:
    """Runs one `Operation`. It keeps in C fields what the table says about it."""

    def __init__(self, op, method=None):
        self.op, self.method, self.vectorcall = op, method, <void*>call_with_vector
        self.target = op.target

    cdef int load(self) except -1:
        """On first use, since a program calls few of the many operations."""
        op = self.op
        declaration, procedure = op.declaration, PROCEDURES[op.declaration.action]
        self.choose, self.kernel = declaration.choose, declaration.kernel
        self.family, self.overrides = op.library.tree, op.library.overrides
        self.name, self.maps = op.name, op.title == "map" and self.method is not None
        self.variants, self.own_keywords = {}, declaration.own_keywords
        self.binding = Binding(op.library.data_tag, False, procedure.is_strict)
        self.checks_pending, self.writes = procedure.checks_pending, procedure.writes
        self.checks_labels = procedure.checks_labels(declaration.rows)
        self.builds_tree, self.keeps_shapes = procedure.builds_tree, declaration.rows.keeps_shapes
        self.returns_nothing, self.moves_rows = procedure.returns_nothing, declaration.rows.moves
        is_plainly_along = type(declaration.rows) is Along and not declaration.rows.pairs
        self.dim_argument = declaration.rows.at if is_plainly_along else -1
        self.stacks, self.joins = op.name == "stack", declaration.action == Action.JOIN
        self.moves_constants = procedure.moves_constants
        needs_steps = self.writes or self.joins or self.checks_pending
        self.takes_small_calls = self.builds_tree and not needs_steps
        self.takes_small_labels = self.keeps_shapes
        if self.kernel is not None:
            self.takes_small_calls = self.kernel.takes_small_calls
            self.takes_small_labels |= self.kernel.moves_small_columns
        self.takes_small_labels &= not (self.checks_labels or self.writes)
        self.procedure, self.gave_data = procedure, True
        return 0

    def __call__(self, *args, **kwargs):
        return self.dispatch(args, kwargs)

    def __getattr__(self, name):
        """A bound method looks its name up here."""
        return getattr(self.method, name)

    @property
    def __doc__(self):
        return self.method.__doc__

    @property
    def __wrapped__(self):
        return self.method

    def run(self, tuple args not None, dict kwargs not None):
        return self.dispatch(args, kwargs)

    def run_if_tree(self, tuple args not None, dict kwargs not None):
        """For a mirrored function, which is the library's own if it is given no tree."""
        for value in args:
            if holds_tree(value):
                return self.dispatch(args, kwargs)
        for value in kwargs.values():
            if holds_tree(value):
                return self.dispatch(args, kwargs)
        return self.target(*args, **kwargs)

    def run_builtin(self, target, tuple args not None, dict kwargs not None):
        """With no regard to overrides, and with `target` as what each leaf gets."""
        if self.procedure is None:
            self.load()
        return self.variant_for(args, kwargs).execute(target, args, kwargs)

    cdef object dispatch(self, tuple args, dict kwargs):
        if self.procedure is None:
            self.load()
        if self.maps:
            if len(args) < 2 or kwargs:
                return self.method(*args, **(kwargs or {}))
            trees = (args[0], *args[2:]) if len(args) > 2 else (args[0],)
            return self.execute(args[1], trees, None)
        if PyDict_GET_SIZE(self.overrides):
            override = self.op.override()
            if override is not None:
                return override(*args, **(kwargs or {}))
        if not args:
            args, kwargs = first_argument_first(kwargs or {})
        if self.stacks and args and type(args[0]) in (list, tuple) and args[0]:
            schema = schema_that_stacks(args[0][0], self.family, 0)
            if schema is not None:
                return self.procedure.stack_by_schema(self, schema, args, kwargs or {})
        return self.variant_for(args, kwargs).execute(self.target, args, kwargs)

    cdef Executor variant_for(self, tuple args, dict kwargs):
        if kwargs and "out" in kwargs:
            name = self.op.variant_name(args, kwargs)
        else:
            name = self.choose and self.choose(self.name, args, kwargs or NO_KEYWORDS)
        if name is None:
            return self
        cdef Executor variant = self.variants.get(name)
        if variant is None:
            variant = Executor(self.op.variant(name))
            variant.load()
            self.variants[name] = variant
        return variant

    cdef object execute(self, target, tuple args, dict kwargs):
        cdef Mode mode
        cdef Binding binding = self.binding
        cdef bint is_fast = self.kernel is not None and read_mode(&mode)
        cdef dict options = NO_KEYWORDS
        if kwargs and self.own_keywords and not self.own_keywords.isdisjoint(kwargs):
            options = {key: kwargs[key] for key in kwargs if key in self.own_keywords}
            kwargs = {key: kwargs[key] for key in kwargs if key not in self.own_keywords}
        elif is_fast or (self.kernel is None and not is_on_general_path()):
            result = None
            if self.takes_small_calls and self.gave_data:
                result = self.run_small(target, args, kwargs, &mode)
            if result is None and is_fast and self.kernel.has_shortcut:
                result = self.kernel.shortcut(target, self.family, args, kwargs, &mode)
            if result is not None:
                return None if self.returns_nothing else result
        if self.writes and args and tag_of(RULES, args[0]) == TREE:
            open_node(args[0])

        cdef Call call = None
        binding.peek = is_fast and self.kernel.reads_packs
        try:
            call = bind_call(args, kwargs, binding, RULES)
            call.op, call.target, call.options = self.op, target, options
            if call.structure.has_lists and self.moves_rows:
                call.was_seen = True
                check_lists_have_rows(call)
            if is_fast:
                self.kernel.run(call, self.family, &mode)
            self.settle_the_rest(call)
        except Exception as error:
            return self.procedure.recover(call, error)
        finally:
            if call is not None:
                call.planned = None  # it may refer back to the call
        result = self.result_of(call) if call.answer is None else call.answer
        recycle(call)
        return result

    cdef object run_small(self, target, tuple args, dict kwargs, Mode* mode):
        """None if it is no `SmallCall`, or the kernel declines it as one."""
        cdef SmallCall small
        cdef int data_tag = ANY_LEAF if self.joins else self.binding.data_tag
        try:
            if not bind_small(&small, target, args, kwargs, data_tag, self.family, self.joins):
                return None
            small.flat.data_tag = self.binding.data_tag
            if has_labels(&small) and not self.takes_small_labels:
                return None
            if not (self.writes or self.joins or is_regular(&small)):
                return None
            return self.execute_small(&small, kwargs, mode)
        finally:
            release(&small)

    cdef object execute_small(self, SmallCall* small, dict kwargs, Mode* mode):
        """The same steps. It is bound in full after all if one of them needs Python."""
        cdef bint are_data = True
        try:
            if self.kernel is not None and not self.kernel.run_small(small, mode):
                return None
            if self.writes or small.answer != NULL:
                return <object>(small.flat.arguments[0].value if self.writes else small.answer)
            small.needs_preparing |= self.checks_pending and not small.is_vouched_for
            small.needs_preparing &= count_pending(&small.flat) > 0
            if not small.needs_preparing:
                are_data = run_target(small, kwargs)
        except Exception as error:
            errors.add_path(error, path_in(small, first_pending(&small.flat)))
            raise
        if are_data and not small.needs_preparing:
            if not has_labels(small) or (self.keeps_shapes and pass_small_labels_on(small)):
                return build_small(small, small.results)
        cdef Call call = bound_in_full(small, self.binding)
        call.op, call.options, call.results_are_data = self.op, NO_KEYWORDS, are_data
        self.settle_the_rest(call)
        return self.result_of(call)

    cdef int settle_the_rest(self, Call call) except -1:
        if call.answer is None and self.needs_preparing(call):
            call.open_pending()
            call.was_seen = True
            self.procedure.prepare(call)
        return self.run_pending(call) if call.answer is None else 0

    cdef bint needs_preparing(self, Call call) except -1:
        if call.labels and self.checks_labels:
            return True
        if call.options is not NO_KEYWORDS and call.options.get("ragged"):
            return True
        if self.writes and (call.was_spread or call.places[0].argument != 0):
            return True
        if not call.has_pending():
            return False
        if call.irregular or call.leading or (call.has_arrays and self.binding.data_tag == TENSOR):
            return True
        return self.checks_pending and not call.is_vouched_for

    cdef int run_pending(self, Call call) except -1:
        if not self.writes:
            call.run(call.target)
            return 0
        # No Python code runs from here on, unless a leaf brings its own, so no signal can stop it.
        try:
            if call.planned is not None:
                call.planned.commit()
            call.run(call.target)
        except Exception as error:
            self.procedure.report_written(call, error)
            raise
        interruption = None
        for commit in call.commits or ():
            try:
                commit()
            except KeyboardInterrupt as caught:
                interruption = caught
                commit()
        if interruption is not None:
            raise interruption
        return 0

    cdef bint follow_plainly(self, Call call) except -1:
        """The labels of the commonest calls, without their Python step."""
        if self.keeps_shapes:
            return pass_columns_on(call)
        return self.dim_argument >= 0 and keep_columns_along(call, self.dim_argument, PerOutput)

    cdef object result_of(self, Call call):
        self.gave_data = call.results_are_data or self.writes or not self.builds_tree
        if self.writes:
            return None if self.returns_nothing else call.operands[0]
        if not self.builds_tree:
            call.was_seen = True
            return self.procedure.finish(call)
        if call.labels and self.moves_constants and any_per_batch(call):
            call.was_seen = True
            self.procedure.move_labels(call)
        elif call.labels and (call.has_columns or self.checks_labels or call.irregular):
            if self.checks_labels or not self.follow_plainly(call):
                call.was_seen = True
                self.procedure.move_labels(call)
        if call.has_packed_results:
            result = packed_tree(call.structure, self.family, call.results, None)
        elif not call.results_are_data:
            result = call.build_each(self.family)
            call.was_seen |= result is None
            return result or self.procedure.finish(call)
        elif call.labels:
            result = build_rows(call.structure, call.results, call.labels, self.family)
        else:
            return call.structure.build(call.results, self.family)
        if call.labels:
            link_constants(call, call.results, result)
        return result


cpdef object schema_that_stacks(sample, family, int depth):
    """A Schema in this sample that declares a ragged field or a Column, or None."""
    cdef int tag = tag_of(RULES, sample)
    if tag == TREE and type(sample) is not family and type(sample)._may_decide_stacking:
        if type(sample)._decides_stacking():
            return type(sample)
    if depth > MAX_DEPTH:
        raise errors.too_deep()
    if tag == TREE and pack_of(sample) is None:
        sample, tag = open_node(sample), DICT
    if tag != DICT and not isinstance(sample, tuple):
        return None
    for child in (<dict>(sample if tag == DICT else dict(enumerate(sample)))).values():
        if tag_of(RULES, child) >= TREE:
            schema = schema_that_stacks(child, family, depth + 1)
            if schema is not None:
                return schema
    return None


cdef bint any_per_batch(Call call) except -1:
    cdef Py_ssize_t position
    for position in call.labels:
        if isinstance(call.results[position], per_batch_type):
            return True
    return False


cdef object call_with_vector(Executor executor, PyObject** values, size_t count, PyObject* names):
    """`__call__`, for which Cython would first make a dict of keywords, even an empty one."""
    cdef Py_ssize_t k, positional = PyVectorcall_NARGS(count)
    cdef tuple args = PyTuple_New(positional)
    cdef dict kwargs = None
    for k in range(positional):
        Py_INCREF(<object>values[k])
        PyTuple_SET_ITEM(args, k, <object>values[k])
    if names != NULL:
        kwargs = {}
        for k in range(len(<tuple>names)):
            kwargs[(<tuple>names)[k]] = <object>values[positional + k]
    return executor.dispatch(args, kwargs)


cdef int allow_vector_calls() except -1:
    cdef Executor sample = Executor.__new__(Executor)
    cdef TypeSlots* slots = <TypeSlots*><PyObject*>Executor
    slots.tp_vectorcall_offset = <char*>&sample.vectorcall - <char*><PyObject*>sample
    slots.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL
    return 0


allow_vector_calls()
