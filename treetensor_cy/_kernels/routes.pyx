"""The commonest calls, from arguments to result without a Python frame.

A route takes only calls in which no leaf or argument needs converting or moving by rows. It
returns None for any other, which the facade's kinds then handle in full.
"""

from libcpp.vector cimport vector

from treetensor_cy._core.call cimport Call, bind_call
from treetensor_cy._core.kinds cimport ARRAY, COLUMN, CONSTANT, TENSOR, TREE, Rules, kind_of
from treetensor_cy._core.node cimport open_node, pack_of
from treetensor_cy._kernels.hazards cimport doubtful_positions, find_shared
from treetensor_cy._kernels.plan cimport MIN_LEAVES

from treetensor_cy._core import containers
from treetensor_cy._kernels import grouping, packing, rows


cpdef enum Route:
    NO_ROUTE
    GENERAL      # one torch call per leaf
    MOVE         # the same, but it would have to move a Column
    ELEMENTWISE  # packed, with a foreach kernel or a cast dtype as its detail
    IN_PLACE
    JOIN         # its detail says whether it stacks
    INDEX


cdef Rules RULES = containers.TREE_RULES
cdef object compute = packing.compute, seal = packing.seal, Update = packing.Update
cdef object continue_chain = packing.continue_chain
cdef object run_foreach = grouping.run_foreach, join = rows.join, gather = rows.gather

# Keywords that mean the same for a buffer as for each leaf, and nothing to the facade.
PLAIN_KEYWORDS = frozenset(
    "input other alpha value min max exponent weight end tensor1 tensor2 condition mask "
    "rounding_mode decimals nan posinf neginf rtol atol equal_nan eps approximate "
    "negative_slope min_val max_val beta threshold lambd dim keepdim".split()
)
cdef object are_plain = PLAIN_KEYWORDS.issuperset


cdef bint needs_facade(values) except -1:
    cdef int kind
    for value in values:
        kind = kind_of(RULES, value)
        if kind == ARRAY or (kind == CONSTANT and isinstance(value, containers.Leading)):
            return True
    return False


cdef bint is_basic_index(index) except -1:
    if type(index) is not tuple:
        return type(index) is int or type(index) is slice or index is None or index is Ellipsis
    for part in <tuple>index:
        if type(part) is tuple or not is_basic_index(part):
            return False
    return True


cdef bint skip_carried(Call call, bint keeps_rows) except -1:
    """Settle the odd positions, if they hold only constants and Columns that stay in place."""
    cdef int kind
    if len(call.operands) > 1 and not keeps_rows:
        return False
    for position in call.odd:
        for k in range(len(call.operands)):
            value = (<list>call.columns[k])[position]
            kind = kind_of(RULES, value)
            if kind_of(RULES, call.operands[k]) != TREE or isinstance(value, (tuple, list)):
                return False
            if kind != CONSTANT and not (kind == COLUMN and keeps_rows):
                return False
    for position in call.odd:
        call.finish(position, call.results[position])
    return True


cdef object elementwise(Call call, target, detail, family):
    if len(call.results) >= MIN_LEAVES:
        tree = compute(call, target, cast_of(detail), family)
        if tree is not None:
            return tree
        if isinstance(detail, tuple):
            run_foreach(call, detail, False)
    call.run(target)
    return seal(call, family) if call.has_packed_results and not call.odd else built(call, family)


cdef inline object cast_of(detail):
    return None if isinstance(detail, tuple) else detail


cdef inline bint is_packed(value) except -1:
    return kind_of(RULES, value) == TREE and pack_of(value) is not None


cdef object built(Call call, family):
    """The tree, or the call itself if the facade has to look at its results."""
    return call.structure.build(call.results, family) if call.uniform and not call.odd else call


cdef object in_place(Call call, target, foreach):
    if call.grown:
        return None
    cdef vector[char] waiting = call.pending, shared
    update = Update(call, target) if len(call.results) >= MIN_LEAVES else None
    if update is not None and update.is_complete:
        update.commit()
        return call.operands[0]
    call.pending.swap(waiting)
    if len(call.results) > 1 and find_shared(call, True, shared):
        return None
    call.pending.swap(waiting)
    if len(call.results) > 1 and doubtful_positions(call, update is not None and update.takes_any):
        return None
    if update is not None:
        update.commit()
        run_foreach(call, foreach, True)
    call.run_writes(target, call.odd)
    return call.operands[0]


cdef object take(int route, target, detail, family, tuple args, dict kwargs):
    """The result; or the finished `Call` if the facade has to complete it; or None."""
    if kwargs and (not are_plain(kwargs) or needs_facade(kwargs.values())):
        return None
    if not args or (route != INDEX and needs_facade(args)):
        return None
    if route == ELEMENTWISE and (is_packed(args[0]) or is_packed(args[len(args) - 1])):
        tree = continue_chain(target, cast_of(detail), family, args, kwargs)
        if tree is not None:
            return tree
    if route == IN_PLACE:
        if kind_of(RULES, args[0]) != TREE:
            return None
        open_node(args[0])

    cdef bint is_view = route == INDEX and is_basic_index(args[1])
    cdef Call call = bind_call(args, kwargs, route > MOVE and not is_view, TENSOR, RULES)
    if call.odd and (route == JOIN or not skip_carried(call, route in (GENERAL, ELEMENTWISE))):
        return None
    if route == ELEMENTWISE:
        return elementwise(call, target, detail, family)
    if route == IN_PLACE:
        return in_place(call, target, detail)
    if route == JOIN:
        dim = args[1] if len(args) == 2 else kwargs.get("dim", 0)
        has_dim = len(args) == 2 or "dim" in kwargs
        if type(dim) is not int or len(args) + len(kwargs) > 1 + has_dim:
            return None
        if call.places[0].item < 0 or len(call.operands) != len(args[0]):
            return None
        join(call, dim, detail)
    elif route == INDEX and not is_view:
        if len(call.operands) > 1 or kind_of(RULES, args[1]) != TENSOR:
            return None
        if args[1].is_cpu and call.results and not getattr(call.results[0], "is_cpu", True):
            return None  # the facade uploads the index once
        gather(call, args[1])
    try:
        call.run(target)
    except RuntimeError:
        if route == JOIN:
            return None  # the facade names the sample that does not fit
        raise
    return built(call, family)


cdef class Router:
    """Runs an operation by its route if it can, and by its kind if not."""

    cdef object family, complete

    def __init__(self, family, complete):
        self.family, self.complete = family, complete

    def run(self, op, engine, tuple args not None, dict kwargs not None):
        if not isinstance(op, tuple):
            raise TypeError("expected an Op")
        _, target, kind, route, detail = <tuple>op
        if route:
            result = take(route, target, detail, self.family, args, kwargs)
            if result is not None:
                return self.complete(op, engine, result) if type(result) is Call else result
        return kind(op, engine, args, kwargs)
